//! The front end: from `.gt` text to a checked [`Epilogue`](epilogue::Epilogue).

pub mod check;
pub mod epilogue;
pub mod syntax;
