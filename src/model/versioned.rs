//! The name and version of a file that one process leaves for the next.

use serde::{Serialize, de::DeserializeOwned};

/// A value that is kept as JSON in the run folder. `sys::stored` reads and writes it.
pub trait Versioned: Default + Serialize + DeserializeOwned {
    const FILE: &str;
    /// A file of any other version is set aside unread.
    const VERSION: u32;
}
