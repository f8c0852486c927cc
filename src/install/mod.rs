//! Getting a node ready: what `temper install` changes, and what `temper doctor` checks.

pub mod checks;
pub mod facts;
pub mod runtime_config;
