//! The command line. `docs/cli.md` is its manual.

mod arguments;
mod commands;
mod device;
mod io;
mod job;
mod memory;
mod self_test;
mod verify;

use std::ffi::OsString;

use clap::Parser;

use self::arguments::{Arguments, Command};
use self::commands::{cache, doctor, inspect, run, schedule, step, tune};
use self::io::console;
use crate::{Error, Result};

/// Runs the command line with these arguments, the program's name first, and gives the exit status: 0, 1 for bad
/// input or a failure, or 2 for bad usage. It never ends the process, and leaves nothing unflushed.
///
/// `doctor --self-test` starts the running program again, and expects it to pass its arguments here.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    main_started_by(std::env::current_exe().map(OsString::from).ok().as_slice(), arguments)
}

/// The same in a host program, such as Python. `launcher` is the command that leads here in a new process.
pub(crate) fn main_started_by(launcher: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => dispatch(arguments.command, launcher),
        Err(usage) if usage.use_stderr() => {
            console::complain(&usage.to_string());
            return 2;
        }
        Err(help) => console::print(&help.to_string()),
    };
    match outcome {
        Ok(()) => return 0,
        Err(Error::Source(report)) => console::complain(&report),
        Err(error) => console::complain(&format!("error: {error}")),
    }
    1
}

fn dispatch(command: Command, launcher: &[OsString]) -> Result<()> {
    match command {
        Command::Check(source) => inspect::check(&source),
        Command::Grad(source) => inspect::grad(&source),
        Command::Schedule(arguments) => schedule::print(&arguments),
        Command::Emit { shared, check, stage } => inspect::emit(&shared, stage, check.as_deref()),
        Command::Compile { shared, step, .. } if step.step => step::compile(&shared, &step),
        Command::Compile { shared, output, stage, .. } => inspect::compile(&shared, stage, output.as_deref()),
        Command::Run(arguments) => run::run(&arguments),
        Command::Tune(arguments) => tune::tune(&arguments),
        Command::Cache { action } => cache::manage(action.unwrap_or_default()),
        Command::Doctor(arguments) if arguments.self_test => self_test::run(&arguments, launcher),
        Command::Doctor(_) => doctor::report(),
    }
}
