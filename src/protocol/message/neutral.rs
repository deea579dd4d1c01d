//! The request of a shared load: the caller's own, without the personal parts that are not in its key.

use super::{
    Head, MessageSettings,
    cookies::{self, CookieTreatment},
    known::AddressForm,
    rules::Dialect,
    scan::{self, Treatment},
};
use http::{HeaderMap, HeaderValue, request::Parts};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

/// In a block of the AS112 project, which only absorbs stray DNS queries. So no client has this address, and a ban on
/// it harms nobody. A documentation address would not do: some libraries class those as private.
const IP: Ipv4Addr = Ipv4Addr::new(192, 175, 48, 100);
const IPV6: Ipv6Addr = Ipv6Addr::new(0x2620, 0x4f, 0x8000, 0, 0, 0, 0, 0x100);
const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(IP, 49152));

enum Edit {
    Keep,
    Replace(Vec<u8>),
    Remove,
}

impl MessageSettings {
    #[cold]
    pub fn has_personal_parts(&self, dialect: Dialect, head: Head<'_>) -> bool {
        self.neutral_head(dialect, head).is_some()
    }

    /// `None` if the request has no personal part.
    pub(super) fn neutral_head(&self, dialect: Dialect, own: Head<'_>) -> Option<Parts> {
        // A part that changes what `key_by` finds is in the key after all, and so it stays.
        let keeps_the_key = |edited: &Parts| {
            self.key_rules.is_empty() || self.rules_key(Head::of_parts(edited)) == self.rules_key(own)
        };
        let without_address = self.without_address(dialect, own).filter(keeps_the_key);
        let so_far = without_address.as_ref().map_or(own, Head::of_parts);
        self.without_tracking(dialect, so_far).filter(keeps_the_key).or(without_address)
    }

    fn without_address(&self, dialect: Dialect, head: Head<'_>) -> Option<Parts> {
        let mut edited = self.edit_headers(dialect, head, |treatment, value| match treatment {
            Treatment::Address(form) => {
                let hops = scan::addresses(value).map(|_| neutral_address(form));
                Edit::Replace(hops.collect::<Vec<_>>().join(", ").into())
            }
            Treatment::Forwarded => Edit::Replace(neutral_forwarded(value)),
            _ => Edit::Keep,
        });
        if self.has_connect_info(head.extensions) {
            let has_changed = edited.is_some();
            let parts = edited.get_or_insert_with(|| head.to_parts());
            if !self.replace_connect_info(&mut parts.extensions, ADDRESS) && !has_changed {
                return None;
            }
        }
        edited
    }

    fn without_tracking(&self, dialect: Dialect, head: Head<'_>) -> Option<Parts> {
        self.edit_headers(dialect, head, |treatment, value| match treatment {
            Treatment::Removed => Edit::Remove,
            Treatment::Cookies => {
                let is_kept = |pair: &&[u8]| self.cookie_treatment(dialect, pair) != CookieTreatment::Removed;
                let kept: Vec<_> = cookies::pairs(value).filter(is_kept).collect();
                match kept.len() {
                    0 => Edit::Remove,
                    all if all == cookies::pairs(value).count() => Edit::Keep,
                    _ => Edit::Replace(kept.join(&b"; "[..])),
                }
            }
            _ => Edit::Keep,
        })
    }

    /// A copy of `head` with the edits made. `None` if they change nothing.
    fn edit_headers(
        &self,
        dialect: Dialect,
        head: Head<'_>,
        edit: impl Fn(Treatment, &HeaderValue) -> Edit,
    ) -> Option<Parts> {
        let edited_value = |name, value: &HeaderValue| match edit(self.treatment(dialect, name, value), value)
        {
            Edit::Keep => Some(value.clone()),
            Edit::Replace(bytes) => {
                let mut replaced = HeaderValue::try_from(bytes).ok()?;
                replaced.set_sensitive(value.is_sensitive());
                Some(replaced)
            }
            Edit::Remove => None,
        };
        if head.headers.iter().all(|(name, value)| edited_value(name, value).as_ref() == Some(value)) {
            return None;
        }
        let mut parts = Head { headers: &HeaderMap::new(), ..head }.to_parts();
        let lines =
            head.headers.iter().filter_map(|(name, value)| Some((name.clone(), edited_value(name, value)?)));
        parts.headers = lines.collect();
        Some(parts)
    }
}

fn neutral_address(form: AddressForm) -> String {
    match form {
        AddressForm::Ip => IP.to_string(),
        AddressForm::Ipv6 => IPV6.to_string(),
        AddressForm::IpAndPort => ADDRESS.to_string(),
        AddressForm::Port => ADDRESS.port().to_string(),
    }
}

fn neutral_forwarded(line: &HeaderValue) -> Vec<u8> {
    let neutral_pair = |pair: &[u8]| match scan::address_name(pair) {
        Some(name) => [name, b"=", IP.to_string().as_bytes()].concat(),
        None => pair.to_vec(),
    };
    let hops = scan::forwarded_hops(line).map(|hop| hop.map(neutral_pair).collect::<Vec<_>>().join(&b';'));
    hops.collect::<Vec<_>>().join(&b", "[..])
}
