//! A node's file system, which is either this machine's or an image's in a folder.

use std::{
    fs, io,
    path::{self, Component, Path, PathBuf},
};

use wildmatch::WildMatch;

use crate::config::input::{self, BadInput};

/// The kernel follows no more links than this in one path.
const MAX_LINKS: usize = 40;

/// The folder that is `/` on the node. Its methods take paths as the node sees them.
pub struct Root {
    folder: PathBuf,
    /// Whether this is the running machine, whose programs may be run and services restarted.
    pub is_live: bool,
}

impl Root {
    /// Uses `folder`, which must exist, as the node's `/`.
    pub fn new(folder: &Path) -> Result<Self, BadInput> {
        let real = folder.canonicalize();
        let real = real.map_err(|error| input::unreadable(error).within(folder.display()))?;
        Ok(Self { is_live: real == Path::new("/"), folder: real })
    }

    /// Converts a path from the command line, which may or may not include the root's folder.
    pub fn path_on_node(&self, given: &Path) -> io::Result<PathBuf> {
        let whole = path::absolute(given)?;
        Ok(Path::new("/").join(whole.strip_prefix(&self.folder).unwrap_or(given)))
    }

    /// Returns where `path` is on this machine. Links and `..` are followed as they would be after
    /// `chroot`, so the result is inside the root. The file need not exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let (mut found, mut rest) = (PathBuf::new(), path.as_ref().to_owned());
        let mut links = 0;
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Ok(self.folder.join(found)) };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::RootDir => found.clear(),
                Component::ParentDir => drop(found.pop()),
                Component::Normal(name) => match self.folder.join(&found).join(name).read_link() {
                    Ok(_) if links == MAX_LINKS => {
                        let path = path.as_ref().display();
                        return Err(io::Error::other(format!("{path} is a loop of links")));
                    }
                    Ok(target) => (next, links) = (target.join(next), links + 1),
                    Err(_) => found.push(name),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = next;
        }
    }

    /// Resolves all of `path` but its last part, for a link that is itself to be made or removed.
    pub fn resolve_folder_of(&self, path: &str) -> io::Result<PathBuf> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(self.resolve(folder)?.join(name))
    }

    /// Whether a file or folder exists.
    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.resolve(path).is_ok_and(|file| file.exists())
    }

    /// Reads a file that only gives a hint, so any failure counts as its absence.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.resolve(path).ok()?).ok()?).into_owned())
    }

    /// Reads a file that may be rewritten, byte for byte. Returns `None` only if it does not exist.
    pub fn read_exactly(&self, path: &Path) -> Result<Option<String>, BadInput> {
        match self.resolve(path).and_then(fs::read_to_string) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(input::unreadable(error).within(path.display())),
        }
    }

    /// Lists a folder's entries by name. A missing folder has none.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let entries = self.resolve(&folder).and_then(fs::read_dir).into_iter().flatten().flatten();
        let mut paths: Vec<_> =
            entries.map(|entry| folder.as_ref().join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    /// Expands each `*` in a path. A part without one is kept whether it exists or not.
    pub fn glob(&self, pattern: &Path) -> Vec<PathBuf> {
        pattern.iter().fold(vec![PathBuf::new()], |folders, part| {
            let part = part.to_string_lossy();
            if !part.contains('*') {
                return folders.iter().map(|folder| folder.join(&*part)).collect();
            }
            let glob = WildMatch::new(&part);
            let entries = folders.iter().flat_map(|folder| self.list(folder));
            entries
                .filter(|path| {
                    glob.matches(&path.file_name().unwrap_or_default().to_string_lossy())
                })
                .collect()
        })
    }

    /// Whether a process has `socket` open. The file alone may be left from an earlier one.
    pub fn is_listening(&self, socket: &Path) -> bool {
        let socket = socket.to_string_lossy();
        // /var/run is a link to /run, and the kernel lists a socket by the name that was bound.
        let name = socket.trim_start_matches("/var");
        let table = self.read("/proc/net/unix").unwrap_or_default();
        let mut bound = table.lines().filter_map(|line| line.rsplit(' ').next());
        self.has(&*socket) && bound.any(|path| path.trim_start_matches("/var") == name)
    }
}
