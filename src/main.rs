//! `temper`: CPU isolation for Kubernetes, as an NRI plugin. docs/architecture.md has the map.

// libFuzzer brings its own.
#![cfg_attr(fuzzing, no_main)]

mod api;
mod cli;
mod config;
mod daemon;
mod fleet;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod install;
mod kube;
mod manifest;
mod model;
mod monitor;
mod nri;
mod policy;
mod scheduler;
mod state;
mod sys;
mod tuning;

use std::process::ExitCode;

fn main() -> ExitCode {
    let Err(error) = cli::run() else {
        return ExitCode::SUCCESS;
    };
    model::text::warn(&format!("{error:#}"));
    ExitCode::from(if error.is::<config::input::BadInput>() { 2 } else { 1 })
}
