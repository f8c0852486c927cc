//! Versioned JSON files in the run folder.

use std::{fs, io, path::Path};

use anyhow::ensure;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use crate::model::text::printable;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub trait Stored: Default + Serialize + DeserializeOwned {
    const FILE: &str;
    const VERSION: u32;

    /// A file that cannot be read is set aside, not overwritten, and counts as empty.
    fn load(folder: &Path) -> Self {
        let path = folder.join(Self::FILE);
        let read = || -> anyhow::Result<Self> {
            let bytes = fs::read(&path)?;
            let Versioned::<()> { version, .. } = serde_json::from_slice(&bytes)?;
            ensure!(
                version == Self::VERSION,
                "it has version {version}, and this temper reads {}",
                Self::VERSION
            );
            Ok(serde_json::from_slice::<Versioned<Self>>(&bytes)?.content)
        };
        if !path.exists() {
            return Self::default();
        }
        read().unwrap_or_else(|error| {
            let aside = path.with_extension("unreadable");
            warn!(
                "going on without {}, now {}: {}",
                path.display(),
                aside.display(),
                printable(&error.to_string())
            );
            let _ = fs::rename(&path, aside);
            Self::default()
        })
    }

    /// All or nothing. There is no fsync, because nothing in it outlives a reboot.
    fn store(&self, folder: &Path) -> io::Result<()> {
        let path = folder.join(Self::FILE);
        let draft = path.with_extension("draft");
        fs::write(
            &draft,
            serde_json::to_vec(&Versioned { version: Self::VERSION, content: self })?,
        )?;
        fs::rename(draft, path)
    }
}
