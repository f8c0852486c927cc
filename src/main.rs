//! `temper`: CPU isolation for Kubernetes, as an NRI plugin. docs/architecture.md has the map.

// libFuzzer brings its own.
#![cfg_attr(fuzzing, no_main)]

mod cgroup;
mod cli;
mod cluster;
mod config;
mod cpuset;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod host;
mod input;
mod log;
mod manifest;
mod millicores;
mod node;
mod nri;
mod observe;
mod pace;
mod placement;
mod profile;
mod scheduler;
mod setup;
mod stored;
mod text;
mod threads;
mod topology;
mod workload;

use std::process::ExitCode;

fn main() -> ExitCode {
    let Err(error) = cli::run() else {
        return ExitCode::SUCCESS;
    };
    text::warn(&format!("{error:#}"));
    ExitCode::from(if error.is::<input::BadInput>() { 2 } else { 1 })
}
