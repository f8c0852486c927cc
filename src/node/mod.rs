//! The node's state, and the one task that owns it.

mod arranger;
mod audit;
mod courier;
mod daemon;
mod member;
#[cfg(test)]
mod model_runtime;
mod regime;
mod roster;
mod run_dir;
#[cfg(test)]
mod simulation;
mod state_file;
mod trial;
mod watcher;

pub use daemon::{Options, run};
