//! Learning a profile from a running container, and trying profiles and tiers on one.

pub mod experiment;
mod learn;
pub mod metric;
mod record;
pub mod refine;
mod score;
pub mod statistics;

use std::{fs::File, io::Write, path::Path};

use anyhow::{Context, Result};
pub use record::{query_for, record};

use crate::config::input::BadInput;

/// How far a long job has come, for the caller to show.
pub struct Progress<'a> {
    /// This many steps are finished.
    pub done: u64,
    /// The job has this many steps.
    pub total: u64,
    /// What is going on, or what the last step found.
    pub message: &'a str,
}

/// Checks that `file` can be created. It is called before a long job, so that no result is lost.
pub fn check_new(file: &Path) -> Result<(), BadInput> {
    File::create_new(file).and_then(|_| std::fs::remove_file(file)).map_err(|error| {
        BadInput::new(file.display(), format!("cannot make it: {error}; name a new file"))
    })
}

/// Writes a result, but never over an existing file.
pub fn write_new(file: &Path, text: &str) -> Result<()> {
    let written = File::create_new(file).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", file.display()))
}
