//! How a subcommand ends.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use virtq_emu::{Attached, Device};

/// Why a subcommand did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// A driver, a ring or a device did something wrong. The exit status is 1.
    Fault(anyhow::Error),
    /// The input, or the output path, could not be used. The exit status is 2.
    Input(anyhow::Error),
}

impl Failure {
    pub fn fault(error: impl Into<anyhow::Error>) -> Self {
        Self::Fault(error.into())
    }

    pub fn input(error: impl Into<anyhow::Error>) -> Self {
        Self::Input(error.into())
    }

    /// Adds the operation that failed.
    pub fn context(self, context: String) -> Self {
        match self {
            Self::Fault(error) => Self::Fault(error.context(context)),
            Self::Input(error) => Self::Input(error.context(context)),
        }
    }

    pub fn status(&self) -> u8 {
        match self {
            Self::Fault(_) => 1,
            Self::Input(_) => 2,
        }
    }

    /// Prints the reason, and returns the exit status.
    pub fn report(self) -> ExitCode {
        let (Self::Fault(error) | Self::Input(error)) = &self;
        note(format_args!("error: {error:#}"));
        ExitCode::from(self.status())
    }
}

impl From<virtq::Error> for Failure {
    fn from(error: virtq::Error) -> Self {
        Self::fault(error)
    }
}

/// Writes `text` and a newline to standard output. Unlike `println!`, it lets a reader such as
/// `head` exit early.
pub fn print(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::input(anyhow::anyhow!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes `text` and a newline to standard error, ignoring a write error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Fails if the driver broke a rule. Call this before reporting the driver's error, which is less
/// specific.
pub fn check_rules(device: &Attached<impl Device>) -> Result<(), Failure> {
    device.violations().into_iter().next().map(Failure::fault).map_or(Ok(()), Err)
}
