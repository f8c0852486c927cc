//! The safe-mode switch. It is a file, so that it also works while the plugin is down.

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::time::sleep;

use crate::{
    api::Client,
    config::Mode,
    state::Cause,
    sys::{file, host},
};

const CHECKS: u32 = 60;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Creates or removes the file that turns safe mode on.
pub fn set(run_dir: &Path, on: bool) -> Result<()> {
    let marker = host::safe_mode_marker(run_dir);
    match if on { file::replace(&marker, b"", 0o644) } else { fs::remove_file(&marker) } {
        Err(error) if !on && error.kind() == io::ErrorKind::NotFound => Ok(()),
        done => done.with_context(|| format!("cannot change {} (are you root?)", marker.display())),
    }
}

/// Waits until the plugin has followed the switch, and returns the mode that it is then in.
/// Returns `None` if no plugin is running. One that runs but does not answer is an error.
pub async fn await_switch(client: &Client, on: bool) -> Result<Option<Mode>> {
    for _ in 0..CHECKS {
        let status = client.status_if_running().await.context(
            "the switch is set, but may not be in force; if the plugin is hung, restart it",
        )?;
        let Some(node) = status.map(|status| status.node) else { return Ok(None) };
        if !on && node.mode_cause == Some(Cause::SafeModeAnnotation) {
            bail!(
                "the node's annotation safe-mode.temper.nri.io keeps safe mode on; remove that too"
            );
        } else if node.safe_mode == on && node.settled {
            return Ok(Some(node.mode));
        }
        sleep(CHECK_INTERVAL).await;
    }
    bail!("the switch is set, but the runtime has not taken the cpusets yet; see `temper status`")
}
