#!/bin/sh
# Stands in for `pgreel wal worker`. The file "mode" beside it says how to answer each request.
here=${0%/*}
echo "$$ $*" >>"$here/starts"
while read -r path; do
    read -r mode <"$here/mode"
    echo "$mode $path" >>"$here/requests"
    case $mode in
        ok) test -f "$path" && echo "ok ${path##*/}" ;;
        slow) sleep 0.3; echo "ok ${path##*/}" ;;
        error) echo "error the disk is 100%s full" ;;
        die) echo "last words" >&2; exit 7 ;;
        wrong-name) echo "ok 000000010000000000000000" ;;
        two-lines) printf 'ok %s\nmore\n' "${path##*/}" ;;
        endless) exec cat /dev/zero ;;
        sleep) exec sleep 3600 ;;
        hang) kill -STOP $$; echo "ok ${path##*/}" ;;
    esac
done
echo "$$" >>"$here/clean-exits"
