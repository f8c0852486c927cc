//! `temper doctor`: printing the checks of a node.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{FormatArg, RunDirArg, SocketArg, show};
use crate::{
    install::{
        Root,
        checks::{self, Check, Verdict},
        facts,
    },
    model::text::printable,
};

/// Prints every check, and fails if one of them means that the plugin cannot work.
pub async fn run(socket: &SocketArg, folder: &RunDirArg, format: &FormatArg) -> Result<()> {
    let plugin = folder.client().status_if_running().await;
    let checks =
        checks::run(&facts::gather(&Root::new(Path::new("/"))?, &socket.nri_socket, plugin));
    let line = |Check { name, verdict, found, fix }: &Check| {
        let fix = if fix.is_empty() { String::new() } else { format!("\n{:26}-> {fix}", "") };
        format!("{verdict:9}{name:17}{}{fix}", printable(found))
    };
    show(format.output, &checks, |checks| checks.iter().map(line).collect::<Vec<_>>().join("\n"))?;
    ensure!(
        checks.iter().all(|check| check.verdict != Verdict::Failure),
        "the plugin cannot work on this node yet"
    );
    Ok(())
}
