//! Which variants of a profile to try, and whether one truly won. Nothing here does I/O.

use crate::{
    config::profile::{AppliedProfile, Class},
    model::container::Placement,
};

/// The chance of keeping a variant that gains nothing is at most this, over all of them together.
const FALSE_GAIN: f64 = 0.025;
/// A smaller gain is not worth a change, however sure.
const MIN_GAIN: f64 = 0.01;
/// The permutation test looks at every way that the rounds could have gone, which doubles with
/// each.
pub const MAX_ROUNDS: usize = 20;

/// Returns variants that each change one thing in `profile`, with a name for that change.
pub fn variants(profile: &AppliedProfile) -> Vec<(String, AppliedProfile)> {
    let mut variants = Vec::new();
    let mut vary = |what: String, change: &dyn Fn(&mut AppliedProfile)| {
        let mut variant = profile.clone();
        change(&mut variant);
        variants.push((what, variant));
    };
    for (index, group) in profile.groups.iter().enumerate() {
        if group.class == Class::Exclusive {
            let other = match profile.asks_for() {
                Some(Placement::Grouped) => Placement::Confined,
                _ => Placement::Grouped,
            };
            vary(other.to_string(), &|variant| variant.placement = Some(other));
        }
        if group.hottest {
            for threads in [profile.threads - 1, profile.threads + 1].into_iter().filter(|&n| n > 0)
            {
                vary(format!("hottest {threads}"), &|variant| variant.threads = threads);
            }
        } else if profile.groups.len() > 1 {
            vary(format!("no {}", group.name), &|variant| drop(variant.groups.remove(index)));
        }
    }
    variants
}

/// Returns the fewest rounds that can show a gain. With fewer, even a variant that won every round
/// could not be told from luck.
pub fn rounds_needed(candidates: usize) -> usize {
    (candidates as f64 / FALSE_GAIN).log2().ceil() as usize
}

/// Returns a random order for the arms of one round, so that the machine's drift favours none.
pub fn order(arms: usize, random: &mut fastrand::Rng) -> Vec<usize> {
    let mut order: Vec<_> = (0..arms).collect();
    random.shuffle(&mut order);
    order
}

/// How an arm did against a baseline.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// The mean gain, as a share of the baseline's score.
    pub gain: f64,
    /// The p-value: the chance of so large a gain between arms that are really equal.
    pub chance: f64,
}

/// Compares two arms by a paired permutation test, which assumes nothing about the noise. Scores
/// are by round, and higher is better.
pub fn compare(scores: &[f64], baseline: &[f64]) -> Comparison {
    let gains: Vec<f64> =
        scores.iter().zip(baseline).map(|(a, b)| a - b).take(MAX_ROUNDS).collect();
    let (observed, ways) = (gains.iter().sum::<f64>(), 1_u32 << gains.len());
    // Swapping the two arms in some rounds gives as large a total gain exactly if those rounds
    // together gained nothing. Each bit of `swapped` stands for a round.
    let does_as_well = |swapped: &u32| {
        let rounds = gains.iter().enumerate().filter(|(round, _)| swapped >> round & 1 == 1);
        rounds.map(|(_, gain)| gain).sum::<f64>() <= 0.0
    };
    let scale: f64 = baseline.iter().map(|score| score.abs()).sum();
    Comparison {
        gain: observed / scale.max(f64::MIN_POSITIVE),
        chance: (0..ways).filter(does_as_well).count() as f64 / f64::from(ways),
    }
}

/// Returns the 95% confidence interval of the gain: the gains that [`compare`]'s test would not
/// reject. Its ends are among the gains of all the subsets of the rounds.
pub fn interval(scores: &[f64], baseline: &[f64]) -> [f64; 2] {
    let mut totals = vec![(0.0, 0.0)];
    for (score, base) in scores.iter().zip(baseline).take(MAX_ROUNDS) {
        let with_round = |(gain, scale)| (gain + score - base, scale + base.abs());
        totals.extend(totals.clone().into_iter().map(with_round));
    }
    let share = |&(gain, scale): &(f64, f64)| gain / scale.max(f64::MIN_POSITIVE);
    let mut gains: Vec<f64> = totals[1..].iter().map(share).collect();
    gains.sort_unstable_by(f64::total_cmp);
    match ((totals.len() as f64 * FALSE_GAIN) as usize).checked_sub(1) {
        Some(outside) => [gains[outside], gains[gains.len() - 1 - outside]],
        None => [f64::NEG_INFINITY, f64::INFINITY],
    }
}

/// Returns the index of the best candidate among those that beat every baseline beyond the noise.
pub fn winner(candidates: &[Vec<f64>], baselines: &[Vec<f64>]) -> Option<usize> {
    let wins = |scores: &[f64]| {
        baselines.iter().map(|baseline| compare(scores, baseline)).all(|result| {
            result.gain >= MIN_GAIN && result.chance <= FALSE_GAIN / candidates.len() as f64
        })
    };
    let total = |index: &usize| candidates[*index].iter().sum::<f64>();
    (0..candidates.len())
        .filter(|&index| wins(&candidates[index]))
        .max_by(|a, b| total(a).total_cmp(&total(b)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::profile::built_in;

    /// The share of 1,000 runs that keep a candidate. The first two arms are the baselines. The
    /// noise has outliers, and the machine warms up as it goes.
    fn share_kept(true_scores: &[f64]) -> f64 {
        let mut random = fastrand::Rng::with_seed(7);
        let mut keeps = || {
            let (mut scores, mut warmth) = (vec![Vec::new(); true_scores.len()], 1.0);
            for _ in 0..10 {
                for arm in order(true_scores.len(), &mut random) {
                    warmth *= 1.01;
                    let outlier = if random.f64() < 0.02 { 0.8 } else { 1.0 };
                    scores[arm]
                        .push(true_scores[arm] * warmth * outlier * (0.9 + 0.2 * random.f64()));
                }
            }
            winner(&scores[2..], &scores[..2]).is_some()
        };
        (0..1000).filter(|_| keeps()).count() as f64 / 1000.0
    }

    #[test]
    fn equal_arms_are_seldom_told_apart() {
        // A hopeless second baseline leaves the first as the only guard.
        for arms in [&[1.0, 1.0, 1.0][..], &[1.0, 0.1, 1.0], &[1.0, 0.1, 1.0, 1.0, 1.0, 1.0]] {
            let kept = share_kept(arms);
            println!("{arms:?}: {kept}");
            assert!(kept <= 0.05, "{arms:?}: {kept}");
        }
    }

    #[test]
    fn a_variant_must_beat_both_baselines() {
        assert!(share_kept(&[1.0, 1.0, 1.3, 0.7]) > 0.95);
        assert_eq!(share_kept(&[1.0, 1.0, 0.7]), 0.0);
        assert_eq!(share_kept(&[0.5, 1.4, 1.0]), 0.0);
    }

    #[test]
    fn the_fewest_rounds_can_show_a_gain_and_ties_show_none() {
        let rounds = rounds_needed(1);
        let run = |score: f64, rounds| winner(&[vec![score; rounds]], &[vec![-2.0; rounds]]);
        assert_eq!(
            [run(-1.0, rounds), run(-1.0, rounds - 1), run(-2.0, 12)],
            [Some(0), None, None]
        );
    }

    #[test]
    fn the_interval_holds_the_true_gain_nineteen_times_in_twenty() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut rounds = |mean: f64| [(); 8].map(|()| mean + 2.0 * (random.f64() - 0.5));
        let intervals = (0..2000).map(|_| interval(&rounds(12.0), &rounds(10.0)));
        let held = intervals.filter(|[low, high]| (*low..=*high).contains(&0.2)).count();
        assert!((1880..1960).contains(&held), "{held}");
        assert_eq!(interval(&[2.0; 5], &[1.0; 5])[1], f64::INFINITY);
    }

    #[test]
    fn each_variant_changes_one_thing() {
        let labels =
            |profile| variants(&profile).into_iter().map(|(label, _)| label).collect::<Vec<_>>();
        assert_eq!(labels(built_in("onnx", 1)), ["grouped", "hottest 2"]);
        assert_eq!(
            labels(built_in("pytorch", 1)),
            ["no feeders", "no nccl-proxies", "no data-loaders"]
        );
    }
}
