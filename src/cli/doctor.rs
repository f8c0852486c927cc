//! `temper doctor`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{FormatArg, RunDirArg, SocketArg, show};
use crate::{
    install::{
        checks::{self, Check, Verdict},
        facts,
    },
    model::text::printable,
};

pub async fn run(socket: &SocketArg, folder: &RunDirArg, format: &FormatArg) -> Result<()> {
    let plugin = folder.client().status().await.ok();
    let checks = checks::run(&facts::gather(Path::new("/"), &socket.nri_socket, plugin));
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
