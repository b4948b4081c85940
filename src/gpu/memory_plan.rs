//! When each of a program's buffers is allocated and freed.

use crate::program::{BufferId, Program};

/// Temporaries up to this size share one allocation, as asking for each would cost more time than it saves memory.
const SMALL_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// At this offset in the allocation that lasts for the whole run.
    Arena(usize),
    Own,
}

/// What happens to memory around one operation.
#[derive(Debug)]
pub struct Lifetimes {
    /// The buffers that it is the first to write.
    pub born: Vec<(usize, Storage)>,
    pub workspace: Storage,
    /// The temporaries and the arguments that no later operation uses.
    pub dead: Vec<usize>,
    pub released: Vec<String>,
}

#[derive(Debug)]
pub struct MemoryPlan {
    pub ops: Vec<Lifetimes>,
    pub arena_bytes: usize,
}

impl MemoryPlan {
    pub fn new(program: &Program, workspaces: impl Iterator<Item = usize>) -> Self {
        let mut last_use = vec![None; program.buffers.len()];
        for (at, op) in program.ops.iter().enumerate() {
            op.reads().into_iter().chain(op.writes()).for_each(|BufferId(buffer)| last_use[buffer] = Some(at));
        }
        let is_result = |buffer: usize| program.results.tensors().any(|result| result.data.0 == buffer);
        let mut arena_bytes = 0;
        let mut temporary = |bytes: usize| {
            if bytes > SMALL_BYTES {
                return Storage::Own;
            }
            let offset = arena_bytes;
            arena_bytes += bytes.next_multiple_of(256);
            Storage::Arena(offset)
        };
        let ops = program.ops.iter().zip(workspaces).enumerate().map(|(at, (op, workspace))| {
            let new = op.writes().into_iter().map(|buffer| buffer.0).filter(|&buffer| buffer >= program.inputs);
            let born = new
                .map(|new| (new, if is_result(new) { Storage::Own } else { temporary(program.buffers[new].span()) }));
            let born = born.collect();
            let dead =
                (program.inputs..last_use.len()).filter(|&buffer| last_use[buffer] == Some(at) && !is_result(buffer));
            let released = program.arguments.iter().filter(|(_, argument)| {
                argument.tensors().filter_map(|tensor| last_use[tensor.data.0]).max() == Some(at)
            });
            let released = released.map(|(name, _)| name.to_owned()).collect();
            Lifetimes { born, workspace: temporary(workspace), dead: dead.collect(), released }
        });
        Self { ops: ops.collect(), arena_bytes }
    }
}
