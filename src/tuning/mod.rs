//! Learning a profile from a running container, and refining it by trials.

pub mod learn;
pub mod refine;
