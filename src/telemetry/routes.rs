//! The `route` label. A caller can make up hosts, so the number of routes is bounded.

use metrics::SharedString;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};

/// Two of them are [`RouteLabel::NONE`] and [`RouteLabel::OTHER`].
pub const ROUTE_LABELS: usize = 128;
const MAX_ROUTE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteLabel(pub u8);

impl RouteLabel {
    /// The request is counted under no route.
    pub const NONE: Self = Self(0);
    /// It has no route, or one that found no room.
    const OTHER: Self = Self(1);
}

#[derive(Default)]
pub struct Routes {
    /// Even an empty one takes 18 KiB, and a keyed cache has no routes.
    labels: OnceLock<papaya::HashMap<Arc<str>, RouteLabel, foldhash::fast::RandomState>>,
    /// The routes of the labels after `OTHER`.
    names: Mutex<Vec<Arc<str>>>,
}

impl Routes {
    pub fn label(&self, route: Option<&str>) -> RouteLabel {
        let Some(route) = route.filter(|route| route.len() <= MAX_ROUTE_BYTES) else {
            return RouteLabel::OTHER;
        };
        let labels = self.labels.get_or_init(Default::default).pin();
        labels.get(route).copied().unwrap_or_else(|| {
            let mut names = self.names.lock();
            if names.len() + 2 == ROUTE_LABELS {
                return labels.get(route).copied().unwrap_or(RouteLabel::OTHER);
            }
            *labels.get_or_insert_with(route.into(), || {
                names.push(route.into());
                RouteLabel(names.len() as u8 + 1)
            })
        })
    }

    /// The index and the name of each label that is published.
    pub fn names(&self) -> impl Iterator<Item = (usize, SharedString)> + use<> {
        let names = self.names.lock().clone().into_iter().map(SharedString::from);
        (usize::from(RouteLabel::OTHER.0)..).zip([SharedString::from("other")].into_iter().chain(names))
    }
}
