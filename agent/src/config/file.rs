use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};

use super::sandbox;

const MAX_BYTES: usize = 1 << 20;

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|f| f.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    let sandbox = read.as_ref().err().and_then(|e| sandbox::blame(path, e));
    let cure = sandbox
        .as_deref()
        .unwrap_or("check the path given to --config");
    read.or_cure("cannot read it", &[(BAD_PATH, cure), (FORBIDDEN, cure)])?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "it is larger than the limit of 1 MiB; check the path given to --config"
    );
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))
}
