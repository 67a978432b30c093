//! The alert rules read only what a broker writes.

use larch_tests::{Broker, Larch, wait_until};

use crate::page::member;

#[test]
fn every_series_in_the_alert_rules_is_in_a_broker_s_metrics() {
    let larch = Larch::start();
    larch.connect().create_topic("t", 1, &[]);
    member::commit(&larch, "g", "t", 0);

    let file = super::yaml("config/alerts.yml");
    let groups = file["groups"].as_array().unwrap();
    for rule in groups.iter().flat_map(|group| group["rules"].as_array().unwrap()) {
        let expression = rule["expr"].as_str().unwrap();
        let words = expression.split([' ', '\n', '(', ')', '[', ',']);
        let selectors = Vec::from_iter(words.filter(|word| word.starts_with("larch_")));
        let is_derived = expression.starts_with("up{") || expression.starts_with("group:");
        assert!(is_derived || !selectors.is_empty(), "{expression}");
        for selector in selectors {
            let (name, matcher) = selector.split_once('{').unwrap_or((selector, ""));
            let labels = Vec::from_iter(matcher.trim_end_matches("\"}").split_once("=\""));
            wait_until(selector, || larch.metric(name, &labels).is_some());
        }
    }
}
