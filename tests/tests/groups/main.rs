//! Consumer groups as applications meet them: other people's clients and tools, and ours.

/// Makes the tests `NAME::larch` and `NAME::kafka` of each function that takes a `Site`.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn larch() {
                let larch = larch_tests::Larch::builder().toml(crate::site::BRISK).start();
                super::$name(&crate::site::Site::new(&larch));
            }

            #[test]
            fn kafka() {
                super::$name(&crate::site::Site::new(larch_tests::Kafka::shared()));
            }
        }
    )*};
}

mod admin;
mod compacted;
mod consumer;
mod library;
mod member;
mod outages;
mod peers;
mod site;
mod transactions;
mod txn_admin;
