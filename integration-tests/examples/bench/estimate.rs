//! Medians, with intervals that assume nothing about how the noise is spread.

use std::fmt;

const CONFIDENCE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let dropped = outliers(values.len());
        Some(Self {
            median: (values[last / 2] + values[last.div_ceil(2)]) / 2.0,
            low: values[dropped],
            high: values[last - dropped],
        })
    }

    /// Of each round's own ratio, which cancels the host's slow drift.
    pub fn of_ratio(above: &[f64], below: &[f64]) -> Option<Self> {
        let ratio = |(&above, &below)| if above == below { 1.0 } else { above / below };
        Self::of(above.iter().zip(below).map(ratio).collect())
    }
}

/// How many values can go from each end, with the true median still likely to be among the rest.
/// Each value falls below it as a fair coin does.
fn outliers(count: usize) -> usize {
    let mut chance = 0.5_f64.powi(count as i32);
    let mut tail = chance;
    let can_drop = |below: &usize| {
        chance *= (count + 1 - below) as f64 / *below as f64;
        tail += chance;
        1.0 - 2.0 * tail >= CONFIDENCE
    };
    (1..count / 2).take_while(can_drop).count()
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, low, high } = self;
        let places = [100.0, 10.0].iter().filter(|&bound| median < bound).count();
        write!(f, "{median:.places$} ({low:.places$}–{high:.places$})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_follow_the_binomial_table() {
        assert_eq!([1, 5, 7, 8, 10, 11, 20].map(outliers), [0, 0, 0, 1, 1, 2, 5]);
        let estimate = Estimate::of(vec![8.0, 1.0, 7.0, 2.0, 6.0, 3.0, 5.0, 4.0]).unwrap();
        assert_eq!(estimate.to_string(), "4.50 (2.00–7.00)");
        assert_eq!(Estimate::of(Vec::new()), None);
    }

    #[test]
    fn ratios_pair_up_by_round() {
        let ratio = Estimate::of_ratio(&[2.0, 20.0, 0.0], &[1.0, 10.0, 0.0]).unwrap();
        assert_eq!(ratio, Estimate { median: 2.0, low: 1.0, high: 2.0 });
    }
}
