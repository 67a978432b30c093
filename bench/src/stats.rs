//! Percentiles within a turn, and the median and spread over rounds.

use serde::Serialize;

/// The smallest value that at least `percent` of the values do not exceed (nearest rank).
pub fn percentile<T: Copy>(sorted: &[T], percent: usize) -> T {
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

/// One figure over all the rounds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order in which they were measured.
    pub rounds: Vec<f64>,
}

impl Summary {
    pub fn of(rounds: Vec<f64>) -> Summary {
        assert!(!rounds.is_empty(), "a run has at least one round");
        let mut sorted = rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Summary { median, min: sorted[0], max: sorted[last], rounds }
    }

    /// How far the farthest round lies from the median, as a share of the median.
    pub fn spread(&self) -> f64 {
        (self.max - self.median).max(self.median - self.min) / self.median
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_value_at_the_nearest_rank() {
        let hundred: Vec<u32> = (1..=100).collect();
        assert_eq!([0, 50, 99, 100].map(|p| percentile(&hundred, p)), [1, 50, 99, 100]);
        assert_eq!([50, 99].map(|p| percentile(&[10, 20, 30], p)), [20, 30]);
        assert_eq!([50, 99].map(|p| percentile(&[7], p)), [7, 7]);
    }

    #[test]
    fn the_median_ignores_an_outlier_and_the_spread_shows_it() {
        let summary = Summary::of(vec![50.0, 9.0, 10.0]);
        assert_eq!((summary.min, summary.median, summary.max), (9.0, 10.0, 50.0));
        assert_eq!(summary.spread(), 4.0);
        assert_eq!(summary.rounds, [50.0, 9.0, 10.0]);
        assert_eq!(Summary::of(vec![10.0, 5.0, 11.0]).spread(), 0.5);
    }

    #[test]
    fn an_even_number_of_rounds_has_its_median_between_the_middle_two() {
        assert_eq!(Summary::of(vec![8.0, 1.0, 2.0, 4.0]).median, 3.0);
    }

    #[test]
    fn a_single_round_has_no_spread() {
        let summary = Summary::of(vec![3.0]);
        assert_eq!((summary.median, summary.spread()), (3.0, 0.0));
    }
}
