//! What a user says about how tiles are cut, ordered and handed out. The planner chooses the rest.

use std::collections::BTreeMap;
use std::fmt;

use crate::common::words::word_enum;

word_enum! {
    /// One of the six GEMMs of a training step.
    pub enum Kernel ("kernel") {
        /// `x @ w1.T` with the activation. A lone GEMM is one too.
        Fc1 = "fc1",
        /// `h @ w2.T`
        Fc2 = "fc2",
        /// `dy @ w2` with the activation's derivative.
        Dact = "dact",
        /// `dc @ w1`
        Dx = "dx",
        /// The gradient of `w1`. A lone weight gradient is one too.
        Dw1 = "dw1",
        /// The gradient of `w2`.
        Dw2 = "dw2",
    }
}

word_enum! {
    /// The last step of a reduction.
    pub enum Reduce ("way to reduce") {
        /// Partial results meet in the output through atomics, in whatever order tiles finish.
        Atomic = "atomic",
        /// Each subtile writes its own slot, and the slots are combined in a fixed order.
        Slots = "slots",
    }
}

word_enum! {
    pub enum BackendName ("back end") {
        Blackwell = "blackwell",
        Hopper = "hopper",
        Portable = "portable",
    }
}

word_enum! {
    pub enum Claim ("way to claim tiles") {
        Static = "static",
        Dynamic = "dynamic",
    }
}

word_enum! {
    pub enum Heights ("kind of heights") {
        Fitted = "fitted",
        Fixed = "fixed",
    }
}

word_enum! {
    pub enum Consumers ("arrangement of consumers") {
        Pingpong = "pingpong",
        Cooperative = "cooperative",
    }
}

word_enum! {
    pub enum Mix ("setting of mix") {
        On = "on",
        Off = "off",
    }
}

word_enum! {
    pub enum Loop ("loop") {
        Group = "group",
        Band = "band",
        Col = "col",
        Row = "row",
    }
}

/// A nest of loops over tiles, outermost first. It has `group`, `col` and `row` once each, and may have `band`
/// somewhere before `row`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    pub loops: Vec<Loop>,
    /// Row tiles in a band. `None` is `band auto`: as many as stay in L2, evened out over the group.
    pub band: Option<u32>,
}

impl Order {
    pub fn position(&self, wanted: Loop) -> Option<usize> {
        self.loops.iter().position(|&found| found == wanted)
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.loops.iter().map(|&level| match (level, self.band) {
            (Loop::Band, Some(tiles)) => format!("band {tiles}"),
            (Loop::Band, None) => "band auto".to_owned(),
            _ => level.to_string(),
        });
        f.write_str(&words.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    pub rows: u32,
    pub cols: u32,
}

impl fmt::Display for TileShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.rows, self.cols)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stages {
    /// As many as fit, which is more for a short tile.
    Auto,
    Exactly(u32),
}

impl fmt::Display for Stages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Exactly(count) => count.fmt(f),
        }
    }
}

macro_rules! lines {
    ($($keyword:ident: $value:ty,)*) => {
        /// The lines of one `schedule` block.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
        pub struct ScheduleOptions {
            $(pub $keyword: Option<$value>,)*
        }

        impl ScheduleOptions {
            pub const KEYWORDS: &[&str] = &[$(stringify!($keyword)),*];

            fn or(&self, base: &Self) -> Self {
                Self { $($keyword: self.$keyword.clone().or_else(|| base.$keyword.clone()),)* }
            }
        }

        /// Each line that is set, indented.
        impl fmt::Display for ScheduleOptions {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(if let Some(value) = &self.$keyword {
                    writeln!(f, "    {} {value}", stringify!($keyword))?;
                })*
                Ok(())
            }
        }
    };
}

lines! {
    backend: BackendName,
    tile: TileShape,
    heights: Heights,
    consumers: Consumers,
    cluster: u32,
    stages: Stages,
    buffers: u32,
    order: Order,
    mix: Mix,
    claim: Claim,
    spare: u32,
    reduce: Reduce,
}

impl ScheduleOptions {
    /// These lines, and those of `base` that they leave open.
    pub fn over(&self, base: &Self) -> Self {
        let mut merged = self.or(base);
        // A tile's width implies the consumers, so a new tile drops the old choice.
        if self.tile.is_some() {
            merged.consumers = self.consumers;
        }
        // Nothing cancels a request for determinism.
        if base.reduce == Some(Reduce::Slots) {
            merged.reduce = base.reduce;
        }
        merged
    }

    /// The lines that `base` does not have, with `; ` between them.
    pub fn changes_from(&self, base: &Self) -> String {
        let (ours, theirs) = (self.to_string(), base.to_string());
        let changed = ours.lines().filter(|&line| theirs.lines().all(|other| other != line));
        changed.map(str::trim).collect::<Vec<_>>().join("; ")
    }
}

/// The `schedule` blocks of one epilogue. See [`Epilogue::parse_schedule`](crate::Epilogue::parse_schedule).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// The block without a kernel covers them all.
    pub(crate) blocks: BTreeMap<Option<Kernel>, ScheduleOptions>,
}

/// These lines for every kernel.
impl From<ScheduleOptions> for Schedule {
    fn from(lines: ScheduleOptions) -> Self {
        Self { blocks: [(None, lines)].into() }
    }
}

impl Schedule {
    /// For each kernel, this schedule's lines and those of `base` that they leave open.
    pub(crate) fn over(&self, base: &Self) -> Self {
        let merged = |&kernel: &Kernel| (Some(kernel), self.lines(kernel).over(&base.lines(kernel)));
        Self { blocks: Kernel::ALL.iter().map(merged).collect() }
    }

    pub(crate) fn lines(&self, kernel: Kernel) -> ScheduleOptions {
        let blocks = [None, Some(kernel)].into_iter().filter_map(|target| self.blocks.get(&target));
        blocks.fold(ScheduleOptions::default(), |base, block| block.over(&base))
    }
}
