//! A broker on a network: logins, rights, limits, the status page and packages.

mod admin;
mod faults;
mod limits;
mod login;
mod package;
mod page;
mod programs;
mod rights;
