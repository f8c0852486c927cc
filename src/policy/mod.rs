//! The decisions, as pure functions with no I/O and no clock.

pub mod enforcement;
pub mod findings;
pub mod groups;
pub mod interrupts;
pub mod placement;
pub mod ranks;
pub mod roles;
pub mod settings;
