//! The standard streams, and the files that commands read and write.

pub mod console;
pub mod files;
pub mod perfetto;
mod recognise;
mod spelling;
pub mod stored;
pub mod unread;
