use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

const MAX_BYTES: usize = 1 << 20;

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read it ({error}); check the path given to --config"))?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "it is larger than the limit of 1 MiB; check the path given to --config"
    );
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))
}
