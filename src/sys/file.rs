//! Writing a file so that a reader or a crash sees all of the old content or all of the new.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

/// Replaces `file`, keeping its owner and mode, or creates it and its folder with `mode`.
pub fn replace(file: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let file = std::path::absolute(file)?;
    let folder = file.parent().unwrap_or(&file);
    fs::create_dir_all(folder)?;
    let (mut draft, old) = (tempfile::NamedTempFile::new_in(folder)?, fs::metadata(&file).ok());
    fchown(&draft, old.as_ref().map(MetadataExt::uid), old.as_ref().map(MetadataExt::gid))?;
    draft.as_file().set_permissions(Permissions::from_mode(old.map_or(mode, |old| old.mode())))?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(file).map(drop)?)
}
