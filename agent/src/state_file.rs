//! Writes the files that outlast a reboot.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

/// After a power cut at any point, the file is either the old one or the new one.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    if !folder.exists() {
        (DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
        File::open(folder.join(".."))?.sync_all()?;
    }
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}
