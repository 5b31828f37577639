//! What the copy's settings ask for and this host does not have. It is said before anything is copied.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use pgreel_base::{Error, refused};

use super::path_of;
use crate::conf;
use crate::scratch::Programs;

type Values = BTreeMap<String, Vec<u8>>;

pub(super) struct Host<'a> {
    /// What each of the copy's settings ends up as.
    pub values: &'a Values,
    pub root: &'a Path,
    /// Absent if PostgreSQL was not found. The directory may be meant for a container.
    pub programs: Option<&'a Programs>,
    /// Whether Debian's programs start the server. They make the folder of its socket.
    pub is_managed: bool,
}

struct Lack {
    /// Completes "this host lacks".
    what: String,
    hint: String,
    stops_the_server: bool,
}

impl Lack {
    fn error(&self) -> Error {
        refused!("this host lacks {}", self.what).with_hint(self.hint.clone())
    }
}

impl Host<'_> {
    /// Warns of all that is lacking, and gives it. Fails if the server `must_start` here, and could not.
    pub(super) fn check(&self, must_start: bool) -> Result<Vec<String>> {
        let mut lacks = self.socket_folders();
        lacks.extend(self.memory(&Memory::of_this_host()));
        if let Some(programs) = self.programs {
            lacks.extend(self.libraries(programs));
            lacks.extend(self.refused_settings(programs));
        }
        let fatal = lacks
            .iter()
            .position(|lack| must_start && lack.stops_the_server)
            .map(|index| lacks.remove(index));
        lacks.iter().for_each(|lack| tracing::warn!("{}", lack.error()));
        if let Some(lack) = fatal {
            bail!(lack.error().with_detail("The server could not start, so nothing was restored."));
        }
        Ok(lacks.into_iter().map(|lack| lack.what).collect())
    }

    fn value(&self, name: &str) -> &[u8] {
        self.values.get(name).map_or(&[], Vec::as_slice)
    }

    fn paths(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        conf::items(self.value(name)).into_iter().map(conf::item_text).map(path_of)
    }

    /// What is in the directory is not there yet.
    fn is_hosts(&self, path: &Path) -> bool {
        path.is_absolute() && !crate::datadir::resolve(path).starts_with(self.root)
    }

    fn socket_folders(&self) -> Vec<Lack> {
        let folders = self.paths("unix_socket_directories").filter(|_| !self.is_managed);
        let lack = |folder: PathBuf| Lack {
            what: format!("{}, which the server needs for its socket", folder.display()),
            hint: "make it, or give --set unix_socket_directories=/tmp.".into(),
            stops_the_server: true,
        };
        folders.filter(|folder| self.is_hosts(folder) && !folder.is_dir()).map(lack).collect()
    }

    fn libraries(&self, programs: &Programs) -> Vec<Lack> {
        let Some(own_folder) = programs.library_folder() else { return Vec::new() };
        let expand =
            |path: &Path| path.strip_prefix("$libdir").map_or(path.to_owned(), |rest| own_folder.join(rest));
        let search = self.values.get("dynamic_library_path").map_or(&b"$libdir"[..], Vec::as_slice);
        let is_lacking = |library: &PathBuf| {
            let places: Vec<PathBuf> = match library.iter().count() {
                1 => search
                    .split(|&byte| byte == b':')
                    .map(|folder| expand(&path_of(folder)).join(library))
                    .collect(),
                _ => vec![expand(library)],
            };
            places.iter().all(|path| {
                self.is_hosts(path) && !path.is_file() && !path.with_added_extension("so").is_file()
            })
        };
        let archives = self.values.get("archive_mode").is_some_and(|mode| conf::boolean(mode) != Some(false));
        let archiver =
            Some(path_of(self.value("archive_library"))).filter(|name| archives && *name != Path::new(""));

        let mut lacks = Vec::new();
        for (setting, libraries, stops_the_server) in [
            ("shared_preload_libraries", self.paths("shared_preload_libraries").collect(), true),
            ("session_preload_libraries", self.paths("session_preload_libraries").collect(), false),
            ("archive_library", Vec::from_iter(archiver), false),
        ] {
            lacks.extend(libraries.into_iter().filter(is_lacking).map(|library| Lack {
                what: format!("the library {}, which {setting} names", library.display()),
                hint: match library.file_stem().is_some_and(|name| name == "pgreel") {
                    true => "run `sudo pgreel module install`. Without the module, the server archives nothing.".into(),
                    false => format!(
                        "install it for the PostgreSQL in {}, or give --set {setting}=OTHERS.",
                        programs.directory().display()
                    ),
                },
                stops_the_server,
            }));
        }
        lacks
    }

    fn memory(&self, memory: &Memory) -> Option<Lack> {
        let wanted = conf::bytes(self.value("shared_buffers"), pgreel_datadir::PAGE_SIZE as u64)?;
        let megabytes = |bytes: u64| bytes >> 20;
        let needs = format!("shared_buffers is {} MB", megabytes(wanted));
        // The kernel may grant more than it has, so only a want of huge pages is sure to stop the server.
        if let Some(huge) =
            memory.huge.filter(|&huge| huge < wanted && conf::boolean(self.value("huge_pages")) == Some(true))
        {
            return Some(Lack {
                what: format!(
                    "huge pages: {needs}, huge_pages is on, and {} MB are reserved",
                    megabytes(huge)
                ),
                hint: "raise vm.nr_hugepages, or give --set huge_pages=try.".into(),
                stops_the_server: self.value("huge_page_size").is_empty(),
            });
        }
        memory.total.filter(|&total| total < wanted).map(|total| Lack {
            what: format!("memory: {needs}, and there are {} MB", megabytes(total)),
            hint: format!("give --set shared_buffers={}MB.", megabytes(total / 4).max(1)),
            stops_the_server: false,
        })
    }

    /// Asks PostgreSQL itself, which knows its build and this host's locales and time zones.
    fn refused_settings(&self, programs: &Programs) -> Option<Lack> {
        let ask = || {
            // It is private to this user, and goes away. A setting can hold a password.
            let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(std::env::temp_dir())?)?;
            let is_checked = |name: &str| !name.ends_with("_file") && name != "data_directory";
            for (name, value) in self.values.iter().filter(|(name, _)| is_checked(name)) {
                file.write_all(&conf::line(name, value))?;
            }
            let mut postgres = programs.command("postgres");
            postgres.current_dir("/");
            postgres.args([
                "-C",
                "port",
                "-D",
                "/",
                "--lc_messages=C",
                "--log_line_prefix=",
                "--log_min_messages=log",
            ]);
            postgres.args(["--log_destination=stderr", "--log_error_verbosity=default", "-c"]);
            postgres
                .arg(["config_file=".as_ref(), file.path().as_os_str()].join(std::ffi::OsStr::new("")))
                .output()
        };
        let output = ask().inspect_err(|error| tracing::debug!("cannot check the settings: {error}")).ok()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let faults = log.lines().filter_map(|line| line.strip_prefix("LOG:  "));
        let faults = faults.filter(|fault| !fault.contains(conf::AUTO));
        let faults: Vec<&str> =
            faults.map(|fault| fault.split(" in file \"").next().unwrap_or(fault)).collect();
        (!output.status.success() && !faults.is_empty()).then(|| Lack {
            what: format!("what a setting asks for: {}", faults.join("; ")),
            hint: "install that locale or feature, or give the setting another value with --set.".into(),
            stops_the_server: true,
        })
    }
}

/// In bytes, where they can be told.
struct Memory {
    /// No more than this process's control groups allow.
    total: Option<u64>,
    huge: Option<u64>,
}

impl Memory {
    fn of_this_host() -> Memory {
        let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
        let (meminfo, groups) = (read("/proc/meminfo".as_ref()), read("/proc/self/cgroup".as_ref()));
        let field = |name: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse::<u64>().ok().map(|kilobytes| kilobytes << 10)
        };
        let group = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
        let limits =
            group.ancestors().map(|group| Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
        let limits = limits.filter_map(|path| read(&path).trim().parse::<u64>().ok());
        Memory { total: limits.chain(field("MemTotal:")).min(), huge: field("Hugetlb:") }
    }
}
