//! The benchmark's eyes in the guest. One process climbs the whole ladder, since starting another
//! would disturb what it measures.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail};
use temper_rig::Reading;

use crate::{
    observe::read_usage,
    service::{PROGRESS, toil_file},
};

const SETTLING: Duration = Duration::from_millis(200);
const ALL_PODS: &str = "/sys/fs/cgroup/kubepods";
const RUNTIME: &str = "/sys/fs/cgroup/system.slice/containerd.service";

/// Every pod is frozen before and after.
#[derive(clap::Args)]
pub struct Ladder {
    /// How many neighbours run
    #[arg(long = "rung")]
    rungs: Vec<usize>,
    /// How long to measure, once for each rung
    #[arg(long)]
    window_ms: Vec<u64>,
    #[arg(long)]
    warm_up_ms: u64,
    workload: PathBuf,
    neighbours: Vec<PathBuf>,
}

impl Ladder {
    pub fn climb(&self) -> Result<()> {
        let freeze = |cgroup: &PathBuf, value| fs::write(cgroup.join("cgroup.freeze"), value);
        await_quiet_runtime()?;
        freeze(&self.workload, "0")?;
        sleep(Duration::from_millis(self.warm_up_ms));
        let mut readings = Vec::new();
        for (&rung, &window) in self.rungs.iter().zip(&self.window_ms) {
            self.neighbours.iter().take(rung).try_for_each(|cgroup| freeze(cgroup, "0"))?;
            sleep(SETTLING);
            readings.push(read(rung, Duration::from_millis(window), &self.workload)?);
        }
        [&self.workload]
            .into_iter()
            .chain(&self.neighbours)
            .try_for_each(|pod| freeze(pod, "1"))?;
        println!("{}", serde_json::to_string(&readings)?);
        Ok(())
    }
}

/// It goes on updating containers for seconds after a plugin has replied.
fn await_quiet_runtime() -> Result<()> {
    let used_micros = || read_usage(Path::new(RUNTIME)).map(|(_, micros)| micros);
    for _ in 0..300 {
        let before = used_micros()?;
        sleep(Duration::from_millis(100));
        if used_micros()? - before < 10_000.0 {
            return Ok(());
        }
    }
    bail!("containerd has been busy for 30 s")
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
    let (first, began) = (progress.metadata()?, SystemTime::now());
    sleep(window);
    let (last, seconds) = (progress.metadata()?, began.elapsed()?.as_secs_f64());
    let after = counters()?;
    let [toil, all_pods, own] = [0, 1, 2].map(|index| {
        let ((began, from), (ended, to)) = (before[index], after[index]);
        (to - from) / (ended - began).as_secs_f64()
    });

    let mut text = String::new();
    progress.seek(SeekFrom::Start(first.len()))?;
    progress.take(last.len() - first.len()).read_to_string(&mut text)?;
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
    // From the end of one unit to the end of another, or a short window would round the rate.
    let from = first.modified()?.max(began - SETTLING);
    let span =
        last.modified()?.duration_since(from).unwrap_or_default().max(window / 2).as_secs_f64();
    let rounded = |value: f64| if value > 0.0 { (value * 100.0).round() / 100.0 } else { 0.0 };
    Ok(Reading {
        neighbours,
        rate: rounded(taken.len() as f64 / span),
        p50_ms: rounded(percentile(50)),
        p90_ms: rounded(percentile(90)),
        p99_ms: rounded(percentile(99)),
        accelerator_percent: rounded(100.0 * accelerated.iter().sum::<f64>() / span),
        millicores: rounded(own / 1000.0),
        neighbours_millicores: rounded((all_pods - own) / 1000.0),
        neighbours_rate: rounded(toil),
    })
}
