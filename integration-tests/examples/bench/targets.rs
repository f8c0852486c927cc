//! What we hold ourselves to, each as a ratio within one run.

use serde::Deserialize;

use crate::{
    arm::Arm,
    estimate::Estimate,
    results::{Cell, Figure, Series},
    scenario::{Scenario, TOP},
};

/// Fewer give no interval of the stated confidence.
const ENOUGH_ROUNDS: usize = 5;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    Idle,
    Loaded,
    Rivals,
    Tail,
    Lending,
    Boundary,
}

pub struct Check {
    pub what: String,
    /// Above 1 is in our favour, for latencies too.
    pub ratio: Estimate,
    pub cpu_ratio: Option<Estimate>,
    pub at_least: f64,
}

impl Check {
    pub fn verdict(&self, rounds: usize) -> &'static str {
        match () {
            () if rounds < ENOUGH_ROUNDS => "too few rounds",
            () if self.ratio.low >= self.at_least => "met",
            () if self.ratio.high < self.at_least => "**missed**",
            () => "within the noise",
        }
    }
}

pub fn check(scenario: &Scenario, series: &Series) -> Vec<Check> {
    let (best, score) = (scenario.best, scenario.score());
    let compare = |what: String, ours: Cell, theirs: Cell, at_least| {
        let cpu_ratio = series.speed(Figure::Cpu, ours, theirs);
        Some(Check { what, ratio: series.speed(score, ours, theirs)?, cpu_ratio, at_least })
    };
    let against_the_best_of = |which: &str, admits: fn(Arm) -> bool, at_least| {
        let rivals = scenario.arms.iter().filter(|&&arm| !arm.is_ours() && admits(arm));
        rivals
            .filter_map(|&rival| {
                compare(
                    format!("Against the best {which}: {rival}"),
                    (best, TOP),
                    (rival, TOP),
                    at_least,
                )
            })
            .min_by(|one, other| one.ratio.median.total_cmp(&other.ratio.median))
    };
    let against_default = |arm: Arm, rung, at_least| {
        let what = format!("{arm}, against the default with {rung} neighbours");
        compare(what, (arm, rung), (Arm::Default, rung), at_least)
    };
    let keeps =
        |arm: Arm| compare(format!("{arm}, loaded against idle"), (arm, TOP), (arm, 0), 0.97);
    let checks_of = |target: &Target| match target {
        Target::Idle => vec![against_default(Arm::Tier, 0, 0.98)],
        Target::Loaded => vec![keeps(best), keeps(Arm::Tier)],
        Target::Rivals => vec![against_the_best_of("rival", |_| true, 1.0)],
        Target::Tail => {
            vec![against_the_best_of(
                "that shares idle CPUs",
                Arm::lets_neighbours_use_idle_cpus,
                2.0,
            )]
        }
        Target::Lending => vec![
            lent_share(series),
            compare(
                "Lending, against the fence".into(),
                (Arm::LendIdle, TOP),
                (Arm::Tier, TOP),
                0.97,
            ),
        ],
        Target::Boundary => vec![against_default(best, 0, 0.98), against_default(best, TOP, 0.98)],
    };
    scenario.targets.iter().flat_map(checks_of).flatten().collect()
}

fn lent_share(series: &Series) -> Option<Check> {
    let values = |figure| series.values(Arm::LendIdle, TOP, figure);
    let idle: Vec<_> =
        values(Figure::Cpu).iter().map(|used| 1000.0 * series.cpus as f64 - used).collect();
    Some(Check {
        what: "The neighbours' part of the CPU time left idle".into(),
        ratio: Estimate::of_ratio(&values(Figure::NeighboursCpu), &idle)?,
        cpu_ratio: None,
        at_least: 0.9,
    })
}

#[cfg(test)]
mod tests {
    use temper_rig::Reading;

    use super::*;
    use crate::results::Sample;

    /// The first check of the server, given each round's p99 with us and with `cpu.idle`.
    fn judged(rounds: &[[f64; 2]]) -> (String, f64, &'static str) {
        let server = crate::scenario::all().unwrap().into_iter().find(|it| it.name == "e-server");
        let round = |&[ours, idle]: &[f64; 2]| {
            [(Arm::LendIdle, ours), (Arm::CpuIdle, idle), (Arm::Default, 500.0)]
                .map(|(arm, p99_ms)| Sample {
                    arm,
                    reading: Reading { neighbours: TOP, p99_ms, ..Reading::default() },
                })
                .into()
        };
        let series = Series { rounds: rounds.iter().map(round).collect(), ..Series::default() };
        let first = check(&server.unwrap(), &series).remove(0);
        (first.what.clone(), first.ratio.median, first.verdict(rounds.len()))
    }

    #[test]
    fn we_are_judged_against_the_strongest_rival_and_a_longer_latency_is_a_loss() {
        let what = String::from("Against the best rival: cpu.idle on neighbours");
        assert_eq!(judged(&[[10.0, 5.0]; 5]), (what.clone(), 0.5, "**missed**"));
        assert_eq!(judged(&[[5.0, 10.0]; 5]), (what, 2.0, "met"));
        assert_eq!(judged(&[[5.0, 10.0]; 4]).2, "too few rounds");
        let mut mixed = [[5.0, 10.0]; 5];
        mixed[3] = [11.0, 10.0];
        assert_eq!(judged(&mixed).2, "within the noise");
    }
}
