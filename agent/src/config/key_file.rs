//! The file that holds one end's private key for the bond.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use synrace_bond::{PrivateKey, PublicKey};
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};
use tracing::warn;

use super::sandbox;

/// A key, and whatever white space an editor may have added.
const MAX_BYTES: u64 = 1024;

/// Writes a new key, never over an existing file.
pub fn create(path: &Path) -> Result<PublicKey> {
    let key = PrivateKey::generate()?;
    let mut options = OpenOptions::new();
    let opened = options.write(true).create_new(true).mode(0o600).open(path);
    let cure = "choose a folder that you may write to";
    let mut file = match opened {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{path:?} exists already; keep it, or remove it to get a new key")
        }
        opened => opened.or_cure(
            format_args!("cannot create {path:?}"),
            &[(BAD_PATH, cure), (FORBIDDEN, cure)],
        )?,
    };
    writeln!(file, "{}", key.reveal())
        .and_then(|()| file.sync_all())
        // Half a key would stand in the way of the next try.
        .inspect_err(|_| drop(fs::remove_file(path)))
        .with_context(|| format!("cannot write {path:?}"))?;
    Ok(key.public())
}

pub fn read(path: &Path) -> Result<PrivateKey> {
    // Opening a pipe would wait for a writer.
    let metadata = reading(path, fs::metadata(path))?;
    ensure!(
        metadata.is_file(),
        "{path:?} is not a file; give the one that `synrace keygen` made"
    );
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    reading(path, read)?;
    let key = (String::from_utf8_lossy(&bytes).parse())
        .map_err(|_| anyhow!("{path:?} holds no key; make one with `synrace keygen`"))?;
    if metadata.permissions().mode() & 0o007 != 0 {
        warn!("every user has access to the key file {path:?}; run `chmod 600` on it");
    }
    Ok(key)
}

fn reading<T>(path: &Path, outcome: io::Result<T>) -> Result<T> {
    let error = outcome.as_ref().err();
    let sandbox = error.and_then(|error| sandbox::blame(path, error));
    ensure!(
        sandbox.is_some() || error.is_none_or(|error| error.kind() != ErrorKind::NotFound),
        "the key file {path:?} does not exist; make it with `synrace keygen`"
    );
    let cure = sandbox.as_deref().unwrap_or("check its path and its owner");
    outcome.or_cure(
        format_args!("cannot read the key file {path:?}"),
        &[(BAD_PATH, cure), (FORBIDDEN, cure)],
    )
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
