//! The workloads and probes that run inside the guest. Those that end print plain numbers.

mod burn;
mod ipc;
mod ladder;
mod observe;
mod service;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
struct Arguments {
    /// The name of its threads
    #[arg(long, global = true)]
    name: Option<OsString>,
    #[command(subcommand)]
    load: Load,
}

#[derive(clap::Subcommand)]
enum Load {
    /// Sleep for ever
    Idle,
    /// Busy threads
    Spin {
        threads: usize,
        #[arg(long)]
        pin: Option<usize>,
        #[arg(long)]
        yields: bool,
        /// First wait for a writer to open this FIFO
        #[arg(long)]
        after: Option<PathBuf>,
    },
    /// Busy threads at these nice values; prints each one's CPU time in ms, then its work
    Work { seconds: u64, nice: Vec<i32> },
    /// Busy and sleeping threads; prints every CPU that they ran on
    Roam {
        seconds: u64,
        threads: usize,
        /// Print how much they did on each CPU from 0 instead
        #[arg(long)]
        counts: bool,
    },
    /// Prints the p50 and p99 of how late a periodic thread wakes, in µs
    Latency { seconds: u64, period_us: u64, busy_us: u64 },
    /// Two threads and two pipes; prints round trips a second
    PingPong { seconds: u64 },
    /// Groups of senders and receivers, as hackbench has; prints messages a second
    Messages { seconds: u64 },
    /// Answers requests on /run/load/server, with a little work each
    Serve,
    /// Threads that compute, then ask the server; prints requests a second
    Ask { seconds: u64, threads: usize },
    /// A neighbour that counts its work
    Toil { threads: usize, number: usize },
    /// A server that computes, then waits for a modelled accelerator
    Respond {
        threads: usize,
        /// Between each thread's requests; without it, one follows another
        #[arg(long)]
        period_us: Option<u64>,
        #[arg(long)]
        compute_us: u64,
        #[arg(long)]
        accelerator_us: u64,
    },
    /// Runs a command, and logs that many bytes of its output as a unit of work
    Relay { bytes: usize, command: Vec<OsString> },
    /// Thaws a workload's pod, then ever more neighbours; prints a reading of each rung, as JSON
    Ladder(ladder::Ladder),
    /// Prints each cgroup's CPU use, in millicores
    Usage { seconds: u64, cgroups: Vec<PathBuf> },
    /// Prints, 25 times a second, the CPUs of a cgroup's hottest threads that are runnable
    Where { seconds: u64, cgroup: PathBuf, hottest: usize },
}

fn main() -> Result<()> {
    let (secs, micros) = (Duration::from_secs, Duration::from_micros);
    let Arguments { name, load } = Arguments::parse();
    name.map(|name| std::fs::write("/proc/self/comm", name.as_encoded_bytes())).transpose()?;
    match load {
        Load::Idle => loop {
            std::thread::park();
        },
        Load::Spin { threads, pin, yields, after } => {
            burn::spin(threads, pin, yields, after.as_deref())
        }
        Load::Work { seconds, nice } => burn::work(secs(seconds), &nice),
        Load::Roam { seconds, threads, counts } => burn::roam(secs(seconds), threads, counts),
        Load::Latency { seconds, period_us, busy_us } => {
            burn::latency(secs(seconds), micros(period_us), micros(busy_us))
        }
        Load::PingPong { seconds } => ipc::ping_pong(secs(seconds)),
        Load::Messages { seconds } => ipc::messages(secs(seconds)),
        Load::Serve => ipc::serve(),
        Load::Ask { seconds, threads } => ipc::ask(secs(seconds), threads),
        Load::Toil { threads, number } => service::toil(threads, number),
        Load::Respond { threads, period_us, compute_us, accelerator_us } => service::respond(
            threads,
            period_us.map(micros),
            micros(compute_us),
            micros(accelerator_us),
        ),
        Load::Relay { bytes, command } => service::relay(bytes, &command),
        Load::Ladder(ladder) => ladder.climb(),
        Load::Usage { seconds, cgroups } => observe::usage(secs(seconds), &cgroups),
        Load::Where { seconds, cgroup, hottest } => {
            observe::sample_cpus(secs(seconds), &cgroup, hottest)
        }
    }
}

fn print<T: ToString>(values: impl IntoIterator<Item = T>) {
    println!("{}", values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(" "));
}

/// Runs `job` on that many threads, and gathers the results.
fn on_threads<T: Send>(threads: usize, job: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let job = &job;
        let workers: Vec<_> = (0..threads).map(|index| scope.spawn(move || job(index))).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().map_err(|_| anyhow::anyhow!("a thread panicked"))?)
            .collect()
    })
}
