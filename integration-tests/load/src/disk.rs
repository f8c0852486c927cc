//! Endless loads that depend on the kernel's threads and locks to reach a disk.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use anyhow::Result;
use rustix::fs::OFlags;

use crate::{on_threads, progress::Log};

/// Direct I/O needs an aligned buffer.
#[repr(align(4096))]
struct Block([u8; 64 << 10]);

/// A unit is one read of 64 KiB, past the page cache.
pub fn read_device(device: &Path) -> Result<()> {
    let device =
        File::options().read(true).custom_flags(OFlags::DIRECT.bits() as i32).open(device)?;
    let mut block = Box::new(Block([0; _]));
    Log::open()?.repeat(1, || Ok(device.read_exact_at(&mut block.0, 0)?))
}

/// A unit is one small append and its fsync, as a database's commit is.
pub fn commit(path: &Path) -> Result<()> {
    const RECORD: [u8; 4096] = [1; _];
    let (file, mut records) = (File::create(path)?, 0);
    Log::open()?.repeat(1, || {
        // The disk is small.
        if records == 256 {
            file.set_len(0)?;
            records = 0;
        }
        file.write_all_at(&RECORD, records * RECORD.len() as u64)?;
        records += 1;
        Ok(file.sync_all()?)
    })
}

/// Spends its time in the file system, so that it is often throttled with a journal handle open.
pub fn churn_files(threads: usize, folder: &Path) -> Result<()> {
    let thread = |index: usize| -> Result<()> {
        let path = folder.join(format!("churn-{index}"));
        loop {
            fs::write(&path, [1; 4096])?;
            fs::remove_file(&path)?;
        }
    };
    on_threads(threads, thread).map(drop)
}
