//! The commands of the manual's page on accidents, and of the README.

use pgreel_testkit::newest;

use super::Site;

const PAGE: &str = include_str!("../../../../../docs/past.md");
