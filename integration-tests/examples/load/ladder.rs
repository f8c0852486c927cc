//! The benchmark's eyes in the guest. One process climbs the whole ladder, since starting another
//! would disturb what it measures.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use temper_rig::Reading;

use crate::{
    observe::read_usage,
    service::{PROGRESS, toil_file},
};

/// Long enough for a profile to find the hottest threads.
const WARM_UP: Duration = Duration::from_millis(2500);
const SETTLING: Duration = Duration::from_millis(500);
const ALL_PODS: &str = "/sys/fs/cgroup/kubepods";

/// Every pod is frozen before and after.
pub fn climb(
    rungs: &[usize],
    window: Duration,
    workload: &Path,
    neighbours: &[PathBuf],
) -> Result<()> {
    let freeze = |cgroup: &Path, value| fs::write(cgroup.join("cgroup.freeze"), value);
    freeze(workload, "0")?;
    sleep(WARM_UP);
    let mut readings = Vec::new();
    for &rung in rungs {
        neighbours.iter().take(rung).try_for_each(|cgroup| freeze(cgroup, "0"))?;
        sleep(SETTLING);
        readings.push(read(rung, window, workload)?);
    }
    for cgroup in [workload].into_iter().chain(neighbours.iter().map(PathBuf::as_path)) {
        freeze(cgroup, "1")?;
    }
    println!("{}", serde_json::to_string(&readings)?);
    Ok(())
}

fn read(neighbours: usize, window: Duration, workload: &Path) -> Result<Reading> {
    let counters = || {
        let sizes = (0..neighbours).filter_map(|number| fs::metadata(toil_file(number)).ok());
        let toil = sizes.map(|file| file.len() as f64).sum();
        anyhow::Ok([
            (Instant::now(), toil),
            read_usage(Path::new(ALL_PODS))?,
            read_usage(workload)?,
        ])
    };
    let mut progress = File::open(PROGRESS)?;
    let before = counters()?;
    let (skipped, began) = (progress.metadata()?.len(), Instant::now());
    sleep(window);
    let (length, seconds) = (progress.metadata()?.len(), began.elapsed().as_secs_f64());
    let after = counters()?;
    let [toil, all_pods, own] = [0, 1, 2].map(|index| {
        let ((began, from), (ended, to)) = (before[index], after[index]);
        (to - from) / (ended - began).as_secs_f64()
    });

    let mut text = String::new();
    progress.seek(SeekFrom::Start(skipped))?;
    progress.take(length - skipped).read_to_string(&mut text)?;
    let unit = |line: &str| {
        let (taken, accelerated) = line.split_once(' ').context("a broken line of progress")?;
        anyhow::Ok((taken.parse::<f64>()? / 1000.0, accelerated.parse::<f64>()? / 1e6))
    };
    let (mut taken, accelerated): (Vec<f64>, Vec<f64>) =
        text.lines().map(unit).collect::<Result<_>>()?;
    taken.sort_by(f64::total_cmp);
    // A unit that outlasts the window took at least as long.
    let percentile =
        |rank: usize| taken.get(taken.len() * rank / 100).map_or(seconds * 1000.0, |&ms| ms);
    let rounded = |value: f64| (value.max(0.0) * 100.0).round() / 100.0;
    Ok(Reading {
        neighbours,
        rate: rounded(taken.len() as f64 / seconds),
        p50_ms: rounded(percentile(50)),
        p90_ms: rounded(percentile(90)),
        p99_ms: rounded(percentile(99)),
        accelerator_percent: rounded(100.0 * accelerated.iter().sum::<f64>() / seconds),
        millicores: rounded(own / 1000.0),
        neighbours_millicores: rounded((all_pods - own) / 1000.0),
        neighbours_rate: rounded(toil),
    })
}
