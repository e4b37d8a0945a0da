use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};

use super::sandbox;

pub fn read(path: &Path) -> Result<String> {
    read_named(path, 1, "--config")
}

/// `named_by` is the flag or the key that gives the path.
pub fn read_named(path: &Path, most_mib: u64, named_by: &str) -> Result<String> {
    let bytes = read_bytes(path, most_mib, named_by)?;
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))
}

pub fn read_bytes(path: &Path, most_mib: u64, named_by: &str) -> Result<Vec<u8>> {
    let (mut bytes, check) = (Vec::new(), format!("check the path given to {named_by}"));
    let read = File::open(path).and_then(|f| f.take((most_mib << 20) + 1).read_to_end(&mut bytes));
    let sandbox = read.as_ref().err().and_then(|e| sandbox::blame(path, e));
    let cure = sandbox.as_deref().unwrap_or(&check);
    read.or_cure("cannot read it", &[(BAD_PATH, cure), (FORBIDDEN, cure)])?;
    ensure!(
        bytes.len() as u64 <= most_mib << 20,
        "it is larger than the limit of {most_mib} MiB; {check}"
    );
    Ok(bytes)
}
