//! `larch-producer`, `larch-consumer` and `larch-admin` as processes. Whatever needs a broker
//! runs twice by the same code: against Larch, and against one shared Apache Kafka.

/// Makes the tests `NAME::larch` and `NAME::kafka` of each function that takes a [`Site`].
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn larch() {
                super::$name(&crate::site::Site::new(&larch_tests::Larch::start()));
            }

            #[test]
            fn kafka() {
                super::$name(&crate::site::Site::new(larch_tests::Kafka::shared()));
            }
        }
    )*};
}

mod admin;
mod connecting;
mod consuming;
mod input;
mod outages;
mod producing;
mod round_trip;
mod site;
mod usage;
