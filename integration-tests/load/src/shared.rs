//! Memory that several processes share.

use std::{fs::File, ptr::null_mut};

use anyhow::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// Maps the file, which starts as zeros if it is new.
///
/// # Safety
///
/// `T` must hold nothing but atomic integers, so that any bytes are valid and may change at any time.
pub unsafe fn map<T>(path: &str) -> Result<&'static T> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    file.set_len(size_of::<T>() as u64)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: The mapping is new, page-aligned, as long as the file and never unmapped.
    Ok(unsafe { &*mmap(null_mut(), size_of::<T>(), access, MapFlags::SHARED, &file, 0)?.cast() })
}
