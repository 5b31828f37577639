//! However `open` ends, nothing is left.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use pgreel_testkit::process::{self, Background, Signal};
use pgreel_testkit::{command, wait_until};

use super::{Shop, TOTAL};

#[test]
fn no_signal_leaves_a_server_or_a_file() {
    let shop = Shop::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGKILL] {
        let mut opened = shop.serve(&[]);
        let (family, socket) = (process::descendants(opened.pid()), opened.socket_directory().to_owned());
        assert!(family.iter().any(|&pid| process::name(pid).is_some_and(|name| name == "postgres")));
        process::signal(opened.pid(), signal);
        assert_eq!(opened.wait().signal(), Some(signal as i32));
        let is_clean = || shop.temporary().is_empty() && !socket.exists();
        if !matches!(signal, Signal::SIGUSR1 | Signal::SIGKILL) {
            assert!(is_clean() && shop.objects("leases").is_empty(), "after {signal}: {}", opened.log());
        }
        wait_until("all is gone", || is_clean() && !family.iter().copied().any(process::is_running));
    }
}

#[test]
fn a_signal_ends_the_command_too_and_an_unused_server_ends_by_itself() {
    let shop = Shop::new();
    let mut open = shop.open(&["--", "sh", "-c", "echo $$; exec sleep 1000"]);
    let mut open = Background(open.stdout(Stdio::piped()).spawn().unwrap());
    let sleeper =
        BufReader::new(open.0.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
    process::signal(open.0.id(), Signal::SIGTERM);
    assert_eq!(open.0.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
    wait_until("the command is gone", || !process::is_running(sleeper));

    let mut opened = shop.serve(&["--idle=2s"]);
    assert_eq!(opened.sql(&format!("select pg_sleep(3); {TOTAL}")).trim(), Shop::LAST_TOTAL);
    assert!(opened.wait().success() && opened.log().contains("no client"), "{}", opened.log());
    assert_eq!((shop.temporary(), shop.objects("leases")), (vec![], vec![]));
}

#[test]
fn serving_outlasts_the_loss_of_its_own_session_but_not_that_of_the_server() {
    const OTHERS: &str = "from pg_stat_activity where backend_type = 'client backend' and pid <> pg_backend_pid() \
                          and query like '%numbackends%'";
    let shop = Shop::new();
    let mut opened = shop.serve(&[]);
    for _ in 0..2 {
        wait_until("its session is there to be ended", || {
            opened.sql(&format!("select pg_terminate_backend(pid, 60000) {OTHERS}")) == "t"
        });
    }
    assert_eq!(opened.sql(TOTAL), Shop::LAST_TOTAL);

    let server = fs::read_to_string(opened.socket_directory().join("pid")).unwrap();
    process::signal(server.trim().parse().unwrap(), Signal::SIGQUIT);
    assert_eq!(opened.wait().code(), Some(1));
    assert!(opened.log().contains("the server has stopped"), "{}", opened.log());
    assert_eq!((shop.temporary(), shop.objects("leases")), (vec![], vec![]));
}

#[test]
fn ctrl_c_cancels_a_query_and_the_session_goes_on() {
    let shop = Shop::new();
    let program = shop.pgreel.path().display();
    let line = format!("exec '{program}' open --xid {} --exclusive -- psql -AtXn -P pager=off", shop.dropper);
    // `script` gives it a terminal.
    let mut terminal = command("script");
    terminal.envs(shop.pgreel.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    terminal
        .env("SHELL", "/bin/sh")
        .args(["-qec", &line, "/dev/null"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut terminal = Background(terminal.spawn().unwrap());
    let (mut keys, screen) = (terminal.0.stdin.take().unwrap(), terminal.0.stdout.take().unwrap());
    let mut screen = BufReader::new(screen).lines().map(Result::unwrap);
    let mut answer = |typed: &str, expected: &str| {
        keys.write_all(typed.as_bytes()).unwrap();
        assert!(screen.any(|line| line.contains(expected)), "no {expected:?} after {typed:?}");
    };
    answer("do $$ begin raise notice 'a%', 'sleep'; perform pg_sleep(1000); end $$;\n", "asleep");
    answer("\x03", "ERROR:");
    answer(&format!("{TOTAL};\n"), Shop::LAST_TOTAL);
    keys.write_all(b"\\q\n").unwrap();
    assert!(terminal.0.wait().unwrap().success());
}
