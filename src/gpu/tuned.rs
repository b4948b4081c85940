//! The schedules that tuning has remembered for one card.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;

use crate::call::{Checked, Sizes};
use crate::codegen::layout::Address;
use crate::codegen::{Form, KernelKey, Plan};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::jit::{Cache, WarnOnce};
use crate::lower::Tuning;
use crate::quant::Format;
use crate::{Arch, Call, Kernel, Result};

/// All that the best schedule depends on, but for the card and the sizes of the groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    epilogue: blake3::Hash,
    kernel: Kernel,
    /// The untuned kernel, and so the lines that the user wrote, without `reduce`.
    key: KernelKey,
    /// The lines `cluster` and `spare`, which shape the grid.
    grid: [Option<u32>; 2],
    groups: usize,
    /// The power of two that is nearest by ratio.
    rows: usize,
    k: usize,
    n: usize,
}

impl Problem {
    /// Refuses a call that has nothing to tune.
    pub fn of<D>(call: &Call<D>, arch: Arch) -> Result<Self> {
        let checked = Checked::new(call, Environment::read()?)?;
        let problem = Self::new(&checked, KernelKey::of(&checked, arch)?);
        if problem.key.form == Form::Stored {
            refuse!(Argument, "only a GEMM has a schedule");
        }
        if [problem.groups, checked.sizes.rows, problem.k, problem.n].contains(&0) {
            refuse!(Argument, "an empty GEMM cannot be tuned; groups, rows, k and n must be 1 or more");
        }
        Ok(problem)
    }

    fn new<D>(checked: &Checked<D>, mut key: KernelKey) -> Self {
        let (Sizes { groups, rows, cols, k }, call) = (checked.sizes, checked.call);
        let n = cols * call.epilogue.inputs()[0].axes.halves();
        let (k, n) = if key.form == Form::Wgrad { (n, k) } else { (k, n) };
        let rows = 1 << (2 * (rows as u64).pow(2)).max(1).ilog(4);
        key.lines.reduce = None;
        let (epilogue, grid) = (call.epilogue.identity(), [checked.lines.cluster, checked.lines.spare]);
        Self { epilogue, kernel: call.kernel(), key, grid, groups, rows, k, n }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { groups, rows, k, n, key, .. } = self;
        write!(f, "groups = {groups}, rows near {rows}, k = {k}, n = {n}, ")?;
        match key.formats.map(|format| format.map_or(key.dtype.word(), Format::word)) {
            [panels, rows] if panels == rows => f.write_str(rows),
            [panels, rows] => write!(f, "{rows} by {panels}"),
        }
    }
}

/// Past so many problems, those without a winner are forgotten, or a job whose shapes keep changing would grow for ever.
const MOST_KNOWN: usize = 1024;

/// What is remembered for one card. The disk is asked once for each problem.
pub struct Winners {
    card: String,
    arch: Arch,
    known: DashMap<Problem, Option<Arc<ScheduleOptions>>>,
    remembered: AtomicUsize,
    cache: Box<dyn Fn() -> Cache + Send + Sync>,
}

impl Tuning for Winners {
    fn kernel_for(&self, checked: &mut Checked<Address>) -> Result<KernelKey> {
        self.complete(checked)
    }
}

impl Winners {
    pub fn new(name: &str, sms: u32, arch: Arch) -> Self {
        let (known, remembered) = Default::default();
        Self { card: format!("{name} with {sms} SMs"), arch, known, remembered, cache: Box::new(Cache::from_env) }
    }

    /// How many times this process has remembered a winner.
    pub fn count(&self) -> usize {
        self.remembered.load(Ordering::Acquire)
    }

    /// The call's kernel, once the lines that it leaves open have been filled with any that are remembered.
    pub fn complete<D>(&self, checked: &mut Checked<D>) -> Result<KernelKey> {
        let untuned = KernelKey::of(checked, self.arch)?;
        let reduce = untuned.lines.reduce;
        let mut problem = Problem::new(checked, untuned);
        let known = self.known.get(&problem).map(|lines| lines.clone());
        let winner = known.map(Ok).unwrap_or_else(|| -> Result<_> {
            let loaded = self.load(&problem, checked).or_else(|error| warn(&error).map(|()| None))?.map(Arc::new);
            if self.known.len() >= MOST_KNOWN {
                self.known.retain(|_, winner| winner.is_some());
            }
            Ok(self.known.entry(problem.clone()).or_insert(loaded).clone())
        })?;
        match winner {
            Some(winner) if !checked.environment.untuned => {
                checked.lines = checked.lines.over(&winner);
                KernelKey::of(checked, self.arch)
            }
            _ => {
                problem.key.lines.reduce = reduce;
                Ok(problem.key)
            }
        }
    }

    /// Keeps the winner for this process, and for others too unless that fails. `title` is for `grouptile cache`.
    pub fn remember(&self, problem: &Problem, title: &str, lines: &ScheduleOptions) -> Result<()> {
        let lines = ScheduleOptions { reduce: None, ..lines.clone() };
        let text = format!("# {title} on {}: {problem}\n{lines}", self.card);
        self.known.insert(problem.clone(), Some(Arc::new(lines)));
        self.remembered.fetch_add(1, Ordering::Release);
        (self.cache)().autotune()?.put(&self.subject(problem), &text)
    }

    fn load<D>(&self, problem: &Problem, checked: &Checked<D>) -> Result<Option<ScheduleOptions>> {
        // Trouble with the cache as a whole is reported when a kernel is compiled.
        let Ok(tuned) = (self.cache)().autotune() else { return Ok(None) };
        let Some(text) = tuned.get(&self.subject(problem))? else { return Ok(None) };
        let lines = ScheduleOptions { reduce: None, ..ScheduleOptions::parse(&text)? };
        // Another build of this release may have planned differently.
        let mut trial = Checked::new(checked.call, checked.environment)?;
        trial.lines = trial.lines.over(&lines);
        Plan::of(checked.call.epilogue.formula(), KernelKey::of(&trial, self.arch)?)?;
        Ok(Some(lines))
    }

    fn subject(&self, problem: &Problem) -> String {
        format!("grouptile {} on {}: {problem:?}", env!("CARGO_PKG_VERSION"), self.card)
    }
}

fn warn(error: &crate::Error) -> Result<()> {
    static IGNORED: WarnOnce = WarnOnce::new();
    IGNORED.warn(&format!("a tuned schedule is ignored: {error}. Tuning again replaces it."))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::tune::tests::{linear, scheduled};
    use crate::{DType, Reduce};

    /// What a new process on this card knows.
    fn process(dir: &Path, card: &str) -> Winners {
        let cache = Cache::at(dir);
        Winners { cache: Box::new(move || cache.clone()), ..Winners::new(card, 132, Arch::Sm90) }
    }

    fn remember(winners: &Winners, call: &Call<()>, text: &str) -> Result<()> {
        winners.remember(&Problem::of(call, Arch::Sm90).unwrap(), "swiglu.fc1", &ScheduleOptions::parse(text).unwrap())
    }

    fn lines(winners: &Winners, call: &Call<()>) -> ScheduleOptions {
        winners.complete(&mut Checked::new(call, Environment::default()).unwrap()).unwrap().lines
    }

    #[test]
    fn a_winner_serves_its_card_and_shape_in_every_process() {
        let (dir, call) = (tempfile::tempdir().unwrap(), linear([8, 4096, 64, 512]));
        let (first, second) = (process(dir.path(), "H100"), process(dir.path(), "H100"));
        let is_tuned = |winners, call: &Call<()>| lines(winners, call).buffers == Some(3);
        assert!(!is_tuned(&first, &call));
        remember(&first, &call, "buffers 3").unwrap();
        assert!(is_tuned(&first, &call) && is_tuned(&second, &call));
        assert!(is_tuned(&second, &linear([8, 2897, 64, 512])) && is_tuned(&second, &linear([8, 5792, 64, 512])));

        for sizes in [[9, 4096, 64, 512], [8, 2896, 64, 512], [8, 5793, 64, 512], [8, 4096, 72, 512], [8, 4096, 64, 8]]
        {
            assert!(!is_tuned(&second, &linear(sizes)), "{sizes:?}");
        }
        let mut other_role = call.clone();
        other_role.options.kernel = Some(Kernel::Fc2);
        assert!(!is_tuned(&second, &other_role) && !is_tuned(&second, &call.clone().output("h", Some(DType::F32))));
        assert!(!is_tuned(&second, &scheduled(call.clone(), "backend portable")));
        assert!(!is_tuned(&process(dir.path(), "H200"), &call));
    }

    #[test]
    fn what_the_user_asks_for_stands() {
        let (dir, mut call) = (tempfile::tempdir().unwrap(), scheduled(linear([8, 4096, 64, 512]), "claim static"));
        remember(&process(dir.path(), "H100"), &call, "claim dynamic; buffers 3; reduce slots").unwrap();
        call.options.deterministic = Some(false);
        let ScheduleOptions { claim, buffers, reduce, .. } = lines(&process(dir.path(), "H100"), &call);
        assert_eq!((claim.unwrap().word(), buffers, reduce), ("static", Some(3), Some(Reduce::Atomic)));
    }

    #[test]
    fn an_entry_that_is_of_no_use_is_ignored() {
        let (dir, call) = (tempfile::tempdir().unwrap(), linear([8, 4096, 64, 512]));
        let untuned = KernelKey::of(&Checked::new(&call, Environment::default()).unwrap(), Arch::Sm90).unwrap().lines;
        for text in ["tile 400 x 128", "a line of the future"] {
            let winners = process(dir.path(), "H100");
            let subject = winners.subject(&Problem::of(&call, Arch::Sm90).unwrap());
            Cache::at(dir.path()).autotune().unwrap().put(&subject, text).unwrap();
            assert_eq!(lines(&winners, &call), untuned);
        }
    }

    #[test]
    fn new_shapes_do_not_pile_up_or_push_a_winner_out() {
        let (file, call) = (tempfile::NamedTempFile::new().unwrap(), linear([8, 4096, 64, 512]));
        let winners = process(file.path(), "H100");
        assert!(remember(&winners, &call, "buffers 3").is_err());
        (9..3 * MOST_KNOWN).for_each(|groups| drop(lines(&winners, &linear([groups, 4096, 64, 512]))));
        assert!(winners.known.len() <= MOST_KNOWN);
        assert_eq!(lines(&winners, &call).buffers, Some(3));
    }

    #[test]
    fn without_a_cache_a_winner_stays_in_memory() {
        let (file, call) = (tempfile::NamedTempFile::new().unwrap(), linear([8, 4096, 64, 512]));
        let winners = process(file.path(), "H100");
        assert!(remember(&winners, &call, "buffers 3").is_err());
        assert_eq!(lines(&winners, &call).buffers, Some(3));
    }
}
