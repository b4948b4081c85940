//! The commands and their options. The comments here are the text of `--help`.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::common::error::refuse;
use crate::quant::Precision;
use crate::{Arch, DType, Kernel, Pairs, Result, jit};

/// Fused, deterministic grouped GEMMs, generated from a few lines of text.
#[derive(Parser)]
#[command(name = "grouptile", bin_name = "grouptile", version, arg_required_else_help = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print a file's mistakes, or each epilogue's signature
    Check(Source),
    /// Print the derived backward, in the language
    Grad(Source),
    /// Print the whole schedule as planned, and the tiles in their order
    Schedule(Schedule),
    /// Print a kernel's CUDA C
    Emit {
        #[command(flatten)]
        shared: Shared,
        /// Print only how it differs from this file, and fail if it does
        #[arg(long, value_name = "SNAPSHOT")]
        check: Option<PathBuf>,
        /// Only this kernel of an epilogue with row statistics, counted from 1
        #[arg(long, value_name = "N")]
        stage: Option<usize>,
    },
    /// Compile a kernel through the cache, which needs no GPU
    Compile {
        #[command(flatten)]
        shared: Shared,
        /// Also write the machine code to this file
        #[arg(short, long, value_name = "CUBIN")]
        output: Option<PathBuf>,
        /// Only this kernel of an epilogue with row statistics, counted from 1
        #[arg(long, value_name = "N")]
        stage: Option<usize>,
        #[command(flatten)]
        step: Step,
    },
    /// Run a kernel on safetensors, or check and time it on random data
    Run(Run),
    /// Race schedules on this GPU, print the fastest, and remember it for this card and shape
    Tune(Tune),
    /// List, prune or clear the compiled kernels on disk
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
    },
    /// Say what was found on this machine, and what is missing
    Doctor(SelfTest),
}

#[derive(Args)]
pub struct Source {
    /// A .gt file, or the name of a built-in such as `swiglu`
    pub file: PathBuf,
    /// Which epilogue, if the file has several
    #[arg(long, value_name = "NAME")]
    pub epilogue: Option<String>,
}

// What picks one kernel, for every command that plans one.
#[derive(Args)]
pub struct Shared {
    #[command(flatten)]
    pub source: Source,
    /// Which GEMM of the epilogue's training step: fc1, fc2, dact, dx, dw1 or dw2
    #[arg(long, default_value = "fc1")]
    pub kernel: Kernel,
    /// Schedule lines that override the file's, such as 'tile 128 x 128; cluster 1'
    #[arg(long, value_name = "TEXT")]
    pub schedule: Option<String>,
    /// Reduce through slots, whatever the schedule says
    #[arg(long)]
    pub deterministic: bool,
    /// How 2*col tensors lie in memory: halves, or interleave:N
    #[arg(long, value_name = "LAYOUT", default_value = "halves")]
    pub pairs: Pairs,
    /// The operands' type: bf16 or f16, or on the CPU f32 or f64 [default: that of --inputs, else bf16]
    #[arg(long, value_name = "TYPE", value_parser = float_type)]
    pub dtype: Option<DType>,
    /// Multiply in low precision: fp8_block, mxfp8, mxfp4 or nvfp4
    #[arg(long)]
    pub precision: Option<Precision>,
    /// Which dimension of w is contiguous [default: n for dact and dx, else k]
    #[arg(long, value_name = "DIMENSION")]
    pub weights: Option<Contiguous>,
    /// Leave out an optional input
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub without: Vec<String>,
    /// Give a number to an input without axes
    #[arg(long, value_name = "NAME=NUMBER", value_parser = setting)]
    pub set: Vec<(String, f64)>,
    /// The GPU architecture to build for, such as sm_80 [default: this GPU's, else sm_90a]
    #[arg(long)]
    pub arch: Option<Arch>,
    /// Where to run
    #[arg(long, default_value = "auto")]
    pub device: Device,
}

#[derive(Args)]
pub struct Step {
    /// Compile every kernel that a training step of expert_mlp or moe asks for, side by side
    #[arg(long, conflicts_with_all = ["kernel", "output", "stage"])]
    pub step: bool,
    /// With --step, the type of one tensor, such as prob=f32 [default: both f32 and the operands' type]
    #[arg(long = "type", value_name = "NAME=TYPE", value_delimiter = ',', value_parser = typing, requires = "step")]
    pub types: Vec<(String, DType)>,
    /// With --step, a tensor that needs no gradient: x, w1, w2, prob, bias1, bias2 or an input of the epilogue
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "step")]
    pub frozen: Vec<String>,
    /// With --step, w1 and w2 are lists with a matrix for each expert
    #[arg(long, requires = "step")]
    pub listed: bool,
    /// With --step, weight gradients are added to each weight's float32 main_grad
    #[arg(long, requires = "step")]
    pub main_grad: bool,
}

#[derive(Args)]
pub struct Schedule {
    #[command(flatten)]
    pub shared: Shared,
    /// The rows of each group
    #[arg(long, value_name = "ROWS,...", required = true, value_delimiter = ',', value_parser = extent(0))]
    pub sizes: Vec<usize>,
    #[command(flatten)]
    pub widths: Widths,
    /// The card's multiprocessors [default: this GPU's, else 132]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub sms: Option<u32>,
    /// Run the kernel on the GPU, and print the tiles in the order in which it took them
    #[arg(long)]
    pub trace: bool,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub shared: Shared,
    /// A safetensors file with x, w, offs and the epilogue's inputs; may be repeated [default: random data]
    #[arg(long, value_name = "IN", requires = "outputs", conflicts_with_all = ["groups", "rows", "k", "n", "seed"])]
    pub inputs: Vec<PathBuf>,
    /// Read a tensor of --inputs, and its scales, under another name, such as h=x
    #[arg(long, value_name = "OLD=NEW", value_delimiter = ',', value_parser = renaming, requires = "inputs")]
    pub rename: Vec<(String, String)>,
    /// The safetensors file to write the outputs to
    #[arg(long, value_name = "OUT", requires = "inputs")]
    pub outputs: Option<PathBuf>,
    /// The number of groups
    #[arg(long, default_value_t = 8, value_parser = extent(1))]
    pub groups: usize,
    /// The rows of all groups together
    #[arg(long, default_value_t = 1000, value_parser = extent(0))]
    pub rows: usize,
    #[command(flatten)]
    pub widths: Widths,
    /// Picks the random data
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Also write when each tile ran on the GPU to this file, for Perfetto, and print where the time went
    #[arg(long, value_name = "JSON")]
    pub timeline: Option<PathBuf>,
}

#[derive(Args)]
pub struct Tune {
    #[command(flatten)]
    pub shared: Shared,
    /// A safetensors file with x, w, offs and the epilogue's inputs [default: random data]
    #[arg(long, value_name = "IN", conflicts_with_all = ["groups", "rows", "sizes", "k", "n", "seed"])]
    pub inputs: Option<PathBuf>,
    /// The number of groups
    #[arg(long, default_value_t = 8, value_parser = extent(1))]
    pub groups: usize,
    /// The rows of all groups together, which are cut at random places
    #[arg(long, default_value_t = 1000, value_parser = extent(0))]
    pub rows: usize,
    /// The rows of each group, in place of --groups and --rows
    #[arg(long, value_name = "ROWS,...", value_delimiter = ',', value_parser = extent(0))]
    #[arg(conflicts_with_all = ["groups", "rows"])]
    pub sizes: Option<Vec<usize>>,
    #[command(flatten)]
    pub widths: Widths,
    /// Picks the random data
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Print the winner, but do not remember it
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct SelfTest {
    /// Check every kind of kernel on this GPU against the CPU, time a few, and print a report
    #[arg(long)]
    pub self_test: bool,
    /// With --self-test, run only these cases
    #[arg(long, value_name = "CASE", value_delimiter = ',', requires = "self_test")]
    pub only: Vec<String>,
    /// With --self-test, leave out the cases that are timed
    #[arg(long, requires = "self_test", conflicts_with = "only")]
    pub no_timing: bool,
    /// With --self-test, how long a case may take before it counts as a hang
    #[arg(long, value_name = "SECONDS", default_value_t = 60, requires = "self_test")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub time_limit: u32,
    /// Be the child process that runs these cases
    #[arg(long, hide = true, value_delimiter = ',', requires = "self_test")]
    pub worker: Vec<String>,
}

#[derive(Args, Clone, Copy)]
pub struct Widths {
    /// The columns of x
    #[arg(long, default_value_t = 256, value_parser = extent(0))]
    pub k: usize,
    /// The columns of the product, or of dy for a weight gradient
    #[arg(long, default_value_t = 512, value_parser = extent(0))]
    pub n: usize,
}

#[derive(Subcommand, Default)]
pub enum CacheAction {
    /// List the kernels, the most recently used first (the default)
    #[default]
    List,
    /// Remove the least recently used kernels until the rest fit
    Prune {
        /// The size to fit, such as 512M [default: the cache's own limit]
        #[arg(long, value_name = "SIZE", value_parser = jit::parse_size)]
        limit: Option<u64>,
    },
    /// Remove every kernel and every tuned schedule
    Clear,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq)]
pub enum Contiguous {
    K,
    N,
}

/// The limit is that of a tensor's dimension.
fn extent(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1 << 30)
}

fn float_type(word: &str) -> Result<DType> {
    match word.parse::<DType>() {
        Ok(dtype) if dtype.is_float() => Ok(dtype),
        _ => refuse!(Type, "expected bf16 or f16, or on the CPU f32 or f64"),
    }
}

fn setting(text: &str) -> Result<(String, f64)> {
    match text.split_once('=').map(|(name, number)| (name.trim(), number.trim().parse())) {
        Some((name, Ok(number))) if !name.is_empty() => Ok((name.to_owned(), number)),
        _ => refuse!(Argument, "expected a name and a number, such as `limit=7`"),
    }
}

fn typing(text: &str) -> Result<(String, DType)> {
    match text.split_once('=') {
        Some((name, dtype)) => Ok((name.trim().to_owned(), dtype.trim().parse()?)),
        None => refuse!(Argument, "expected a name and a type, such as `prob=f32`"),
    }
}

fn renaming(text: &str) -> Result<(String, String)> {
    match text.split_once('=') {
        Some((old, new)) => Ok((old.trim().to_owned(), new.trim().to_owned())),
        None => refuse!(Argument, "expected the name in the file and the name to read it as, such as `h=x`"),
    }
}
