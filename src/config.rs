//! What the settings that come from a file have in common, and [`Lifetime`]'s form in one.

use crate::{ConfigError, Lifetime};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{
        self, MapAccess, Visitor,
        value::{MapAccessDeserializer, StrDeserializer},
    },
};
use std::{fmt, time::Duration};

/// A duration such as `"30s"`, `"250ms"` or `"1h 30m"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub Duration);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;

        impl Visitor<'_> for Text {
            type Value = Time;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a duration with its unit, such as \"30s\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Time, E> {
                let time = humantime::parse_duration(text.trim());
                time.map(Time).map_err(|error| {
                    E::custom(format_args!("{text:?} is not a duration such as \"30s\": {error}"))
                })
            }
        }

        deserializer.deserialize_str(Text)
    }
}

/// A number of bytes, or text such as `"64 MiB"`. It is written as a number, since the text would be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Size(#[serde(deserialize_with = "number_or_text")] pub u64);

fn number_or_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    bytesize::ByteSize::deserialize(deserializer).map(|size| size.0)
}

/// Deserializes a table and has `check` judge it. An error names its field, which some formats would not do.
pub fn checked<'de, T: Deserialize<'de>, U, D: Deserializer<'de>>(
    deserializer: D,
    check: impl FnOnce(T) -> Result<U, ConfigError>,
) -> Result<U, D::Error> {
    let fields =
        serde_path_to_error::deserialize(deserializer).map_err(|error| match error.path().iter().next() {
            Some(_) => de::Error::custom(format_args!(
                "invalid `{}`: {}",
                error.path(),
                error.inner().to_string().trim_end()
            )),
            None => error.into_inner(),
        })?;
    check(fields).map_err(de::Error::custom)
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LifetimeFields {
    ttl: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    stale_while_revalidate: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stale_if_error: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    absent_for: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    soft_timeout: Option<Time>,
    jitter: Option<f64>,
    early_refresh: Option<f64>,
    refresh_ahead: Option<usize>,
}

impl LifetimeFields {
    fn into_lifetime(self) -> Result<Lifetime, ConfigError> {
        let (default, time) = (Lifetime::new(self.ttl.0), |time: Option<Time>| time.map(|time| time.0));
        let lifetime = Lifetime {
            stale_while_revalidate: time(self.stale_while_revalidate).unwrap_or_default(),
            stale_if_error: time(self.stale_if_error).unwrap_or_default(),
            absent_for: time(self.absent_for),
            soft_timeout: time(self.soft_timeout),
            jitter: self.jitter.unwrap_or(default.jitter),
            beta: self.early_refresh.unwrap_or(default.beta),
            refresh_ahead: self.refresh_ahead.unwrap_or(default.refresh_ahead),
            ..default
        };
        lifetime.check().map(|()| lifetime)
    }
}

impl Serialize for Lifetime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let window = |window: Duration| (!window.is_zero()).then_some(Time(window));
        let fields = LifetimeFields {
            ttl: Time(self.ttl),
            stale_while_revalidate: window(self.stale_while_revalidate),
            stale_if_error: window(self.stale_if_error),
            absent_for: self.absent_for.map(Time),
            soft_timeout: self.soft_timeout.map(Time),
            jitter: Some(self.jitter),
            early_refresh: Some(self.beta),
            refresh_ahead: Some(self.refresh_ahead),
        };
        fields.serialize(serializer)
    }
}

/// A duration such as `"30s"`, or a table with `ttl` and the names of the setters.
impl<'de> Deserialize<'de> for Lifetime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrTable;

        impl<'de> Visitor<'de> for TextOrTable {
            type Value = Lifetime;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a lifetime: a duration such as \"30s\", or a table with `ttl`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Lifetime, E> {
                let ttl = Time::deserialize(StrDeserializer::<E>::new(text));
                ttl.map(|ttl| ttl.0.into())
                    .map_err(|error| E::custom(format_args!("invalid lifetime: {error}")))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Lifetime, A::Error> {
                checked(MapAccessDeserializer::new(table), LifetimeFields::into_lifetime)
            }
        }

        deserializer.deserialize_any(TextOrTable)
    }
}

/// Defines a public type that wraps a table of optional fields, and that is checked as it is deserialized.
macro_rules! config_table {
    ($(#[$doc:meta])* $name:ident($fields:ident) { $($field:ident: $type:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
        #[serde(transparent)]
        pub struct $name($fields);

        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a table of settings")]
        struct $fields {
            $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<$type>),*
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::checked(deserializer, |fields: $fields| fields.check().map(|()| Self(fields)))
            }
        }
    };
}
pub(crate) use config_table;
