//! Teaching serde the forms that values take in the file.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, de};

/// Reads a TOML string or number through `FromStr`, so that the file and flags share one parser.
pub(super) fn from_text<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = String>,
{
    struct Text<T>(std::marker::PhantomData<T>);

    impl<T: FromStr<Err = String>> de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string or a number")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            let shown: String = text.chars().take(80).collect();
            text.parse().map_err(|cause| E::custom(format!("{shown:?}: {cause}")))
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Text(std::marker::PhantomData))
}

macro_rules! deserialize_from_text {
    ($($name:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::decode::from_text(deserializer)
            }
        }
    )+};
}
pub(super) use deserialize_from_text;

/// A value written either alone or as a table.
pub(super) enum OrTable<Plain, Table> {
    Plain(Plain),
    Table(Table),
}

impl<'de, Plain: Deserialize<'de>, Table: Deserialize<'de>> Deserialize<'de>
    for OrTable<Plain, Table>
{
    // serde's untagged enums would lose the inner error and its place.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use de::IntoDeserializer;

        struct Either<Plain, Table>(std::marker::PhantomData<(Plain, Table)>);

        impl<'de, Plain: Deserialize<'de>, Table: Deserialize<'de>> de::Visitor<'de>
            for Either<Plain, Table>
        {
            type Value = OrTable<Plain, Table>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table, like { limit = \"20ms\" } or { P1 = \"reset\" }")
            }

            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
                Plain::deserialize(value.into_deserializer()).map(OrTable::Plain)
            }

            fn visit_str<E: de::Error>(self, value: &str) -> Result<Self::Value, E> {
                Plain::deserialize(value.into_deserializer()).map(OrTable::Plain)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                Table::deserialize(de::value::MapAccessDeserializer::new(map)).map(OrTable::Table)
            }
        }

        deserializer.deserialize_any(Either(std::marker::PhantomData))
    }
}
