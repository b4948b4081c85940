//! `emit --check`: compares a kernel's CUDA with a recorded copy.

use std::path::Path;
use std::time::Duration;

use similar::TextDiff;

use crate::cli::io::console;
use crate::common::error::refuse;
use crate::lang::syntax;
use crate::{Error, Result};

/// After this long the diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(2);

/// Prints a unified diff and fails, unless the file holds `cuda`.
pub fn check(path: &Path, cuda: &str) -> Result<()> {
    let name = path.display().to_string();
    let fix = format!("run the same command with `> {name}` in place of `--check {name}`");
    let bytes =
        std::fs::read(path).map_err(|cause| Error::io("read", path, format!("{cause}; to record it, {fix}")))?;
    let Some(recorded) = syntax::decode(&bytes) else { refuse!(Io, "{name} is not text; to record it, {fix}") };
    let (recorded, cuda) = (as_emitted(&recorded), as_emitted(cuda));
    if recorded == cuda {
        return Ok(());
    }
    let diff = TextDiff::configure().timeout(PATIENCE).diff_lines(&recorded, &cuda);
    console::print(&diff.unified_diff().header(&name, "emitted").to_string())?;
    refuse!(Argument, "the CUDA differs from {name}; to accept the change, {fix}")
}

/// Undoes what an editor, a shell or git may do to a file that nobody meant to change.
fn as_emitted(text: &str) -> String {
    syntax::plain_lines(text).trim_end_matches('\n').to_owned() + "\n"
}
