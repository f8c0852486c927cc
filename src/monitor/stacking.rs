//! Finding hot threads that share a core, by sampling where they run. This needs no scheduler.

use std::{collections::HashMap, thread::sleep, time::Duration};

use crate::{
    model::{thread::Tid, topology::Topology},
    policy::findings::Stacking,
    sys::threads,
};

const SAMPLES: u32 = 20;
/// The gap is no multiple of a scheduler tick, so that the samples do not fall in step with one.
const SAMPLE_GAP: Duration = Duration::from_millis(11);

/// Samples each set of threads over a quarter of a second, and returns a result for each set.
pub fn sample(sets: &[Vec<Tid>], topology: &Topology) -> Vec<Stacking> {
    // More threads than the machine has cores must stack, so there is no need to look.
    let is_worth_sampling = |set: &Vec<Tid>| (2..=topology.cores().len()).contains(&set.len());
    let mut samples = vec![Vec::new(); sets.len()];
    for _ in (0..SAMPLES).filter(|_| sets.iter().any(is_worth_sampling)) {
        sleep(SAMPLE_GAP);
        for (set, samples) in sets.iter().zip(&mut samples).filter(|it| is_worth_sampling(it.0)) {
            let threads = set.iter().filter_map(|&tid| threads::read_stat(tid));
            samples.push(threads.filter(|it| it.is_runnable).map(|it| it.last_cpu).collect());
        }
    }
    let stacking = |samples: &Vec<Vec<usize>>| Stacking {
        core: share_together(samples, |cpu| topology.core_of(cpu)),
        cpu: share_together(samples, Some),
    };
    samples.iter().map(stacking).collect()
}

/// Returns the share of the sampled threads that had another in the same `place`.
fn share_together(samples: &[Vec<usize>], place: impl Fn(usize) -> Option<usize>) -> f64 {
    let together = |cpus: &Vec<usize>| {
        let mut counts = HashMap::new();
        cpus.iter().for_each(|&cpu| *counts.entry(place(cpu)).or_insert(0_usize) += 1);
        counts.into_values().filter(|&count| count > 1).sum::<usize>()
    };
    let seen: usize = samples.iter().map(Vec::len).sum();
    samples.iter().map(together).sum::<usize>() as f64 / seen.max(1) as f64
}
