//! The node's state, and the one task that owns it.

mod arranger;
mod daemon;
mod member;
mod regime;
mod roster;
mod run_dir;
mod state_file;
mod trial;
mod watcher;

pub use daemon::{Options, run};
