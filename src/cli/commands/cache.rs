//! The `cache` command.

use std::time::SystemTime;

use bytesize::ByteSize;

use crate::Result;
use crate::cli::arguments::CacheAction;
use crate::cli::io::console::{self, counted};
use crate::jit::{Cache, Entry, Removed};

pub fn manage(action: CacheAction) -> Result<()> {
    let cache = Cache::from_env();
    let report = |Removed { entries, bytes }| format!("removed {}, {}\n", counted(entries, "kernel"), ByteSize(bytes));
    let tuned = || cache.autotune()?.headings();
    let done = match action {
        CacheAction::List => {
            let schedules = tuned()?.into_iter().map(|heading| format!("tuned {}\n", heading.trim_start_matches("# ")));
            cache.entries()?.iter().map(line).chain(schedules).collect()
        }
        CacheAction::Prune { limit } => report(cache.prune(limit.unwrap_or(cache.limit()?))?),
        CacheAction::Clear => match (tuned()?.len(), report(cache.clear()?)) {
            (0, kernels) => kernels,
            (count, kernels) => format!("{kernels}removed {}\n", counted(count, "tuned schedule")),
        },
    };
    console::print(&(done + &summary(&cache)?))
}

/// Where the cache is, and how full.
pub fn summary(cache: &Cache) -> Result<String> {
    let entries = cache.entries()?;
    let (kernels, used) = (counted(entries.len(), "kernel"), ByteSize(entries.iter().map(|entry| entry.bytes).sum()));
    let folder = cache.dir().map(|dir| dir.display().to_string()).unwrap_or_default();
    Ok(format!("{kernels} in {folder}, {used} of at most {}", ByteSize(cache.limit()?)))
}

fn line(Entry { key, name, bytes, last_use }: &Entry) -> String {
    let age = match SystemTime::now().duration_since(*last_use).unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    format!("{key}  {:>9}  {age:>8} ago  {name}\n", ByteSize(*bytes))
}
