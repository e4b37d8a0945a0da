//! The file that holds one end's private key for the bond.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use synrace_bond::{PrivateKey, PublicKey};
use tracing::warn;

/// A key, and whatever white space an editor may have added.
const MAX_BYTES: u64 = 1024;

/// Writes a new key, never over an existing file.
pub fn create(path: &Path) -> Result<PublicKey> {
    let key = PrivateKey::generate()?;
    let mut options = OpenOptions::new();
    let opened = options.write(true).create_new(true).mode(0o600).open(path);
    let mut file = opened.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            anyhow!("{path:?} exists already; keep it, or remove it to get a new key")
        }
        _ => anyhow!("cannot create {path:?} ({error}); choose a folder that you may write to"),
    })?;
    writeln!(file, "{}", key.reveal())
        .and_then(|()| file.sync_all())
        // Half a key would stand in the way of the next try.
        .inspect_err(|_| drop(fs::remove_file(path)))
        .with_context(|| format!("cannot write {path:?}"))?;
    Ok(key.public())
}

pub fn read(path: &Path) -> Result<PrivateKey> {
    let unreadable = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("the key file {path:?} does not exist; make it with `synrace keygen`")
        }
        _ => anyhow!("cannot read the key file {path:?} ({error}); check its path and its owner"),
    };
    // Opening a pipe would wait for a writer.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    ensure!(
        metadata.is_file(),
        "{path:?} is not a file; give the one that `synrace keygen` made"
    );
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    let key = (String::from_utf8_lossy(&bytes).parse())
        .map_err(|_| anyhow!("{path:?} holds no key; make one with `synrace keygen`"))?;
    if metadata.permissions().mode() & 0o007 != 0 {
        warn!("every user has access to the key file {path:?}; run `chmod 600` on it");
    }
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_is_private_and_is_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let public = create(&path).unwrap();
        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
        assert!(create(&path).unwrap_err().to_string().contains("exists"));
        assert_eq!(read(&path).unwrap().public(), public);

        let link = folder.path().join("link");
        std::os::unix::fs::symlink("elsewhere", &link).unwrap();
        assert!(create(&link).is_err());
        assert!(!folder.path().join("elsewhere").exists());
    }

    #[test]
    fn what_is_no_key_is_refused_without_being_shown() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let complaint = |path| read(path).unwrap_err().to_string();
        assert!(complaint(&path).contains("does not exist"));
        assert!(complaint(folder.path()).contains("not a file"));
        for text in [&b""[..], b"secret", b"\xff\xfe", &b"secret".repeat(9999)] {
            fs::write(&path, text).unwrap();
            let complaint = complaint(&path);
            assert!(complaint.contains("holds no key") && !complaint.contains("secret"));
        }
    }
}
