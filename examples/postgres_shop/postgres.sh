#!/bin/sh
# A private PostgreSQL that lives in one folder. Its socket is in that folder, which nobody else may
# enter. If it is given a port, it also listens there on loopback, and asks for the password in DIR/password.
set -eu

usage() {
    cat >&2 <<'END'
usage: postgres.sh install            install PostgreSQL, unless it is there
       postgres.sh start DIR [PORT]   install it, set up DIR if new or empty, and run in the foreground
       postgres.sh psql DIR [ARG...]  run psql on it
END
    exit 2
}

fail() {
    echo "postgres.sh: $*" >&2
    exit 1
}

# Debian and Ubuntu keep the server's programs off the PATH.
add_newest_to_path() {
    PATH="$PATH:$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)"
}
add_newest_to_path
# The database's address is this script's to say.
unset PGHOSTADDR PGPORT PGSERVICE

install_if_missing() {
    command -v initdb >/dev/null && return
    command -v apt-get >/dev/null || fail "install PostgreSQL 14 or later, and put initdb on the PATH"
    sudo=
    if [ "$(id -u)" != 0 ]; then
        sudo=$(command -v sudo) || fail "PostgreSQL is missing: run '$0 install' as root"
    fi
    $sudo sh -eu <<'END'
# Left alone, the package would also start a server for the whole machine.
settings=/etc/postgresql-common/createcluster.d
mkdir -p $settings
trap 'rm -f $settings/postgres-shop.conf' EXIT
echo 'create_main_cluster = false' >$settings/postgres-shop.conf
apt-get update -q </dev/null
DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends postgresql </dev/null
END
    add_newest_to_path
}

start() {
    install_if_missing
    mkdir -p "$1"
    dir=$(cd "$1" && pwd)
    [ -f "$dir/PG_VERSION" ] || [ -z "$(ls -A "$dir")" ] || fail "$dir is neither empty nor a database"
    cd /

    # PostgreSQL refuses to run as root. Unlike su, setpriv leaves no process in between to miss a signal.
    as_owner=
    if [ "$(id -u)" = 0 ]; then
        as_owner="setpriv --reuid=postgres --regid=postgres --clear-groups"
        chown postgres: "$dir"
        $as_owner test -w "$dir" || fail "the user postgres may not enter a folder above $dir: choose another, such as /tmp/shop"
    fi
    [ -f "$dir/PG_VERSION" ] ||
        $as_owner initdb --pgdata="$dir" --username=shop --auth=trust --encoding=UTF8 --no-locale --no-sync
    address=
    if [ -n "${2-}" ]; then
        address=127.0.0.1
        require_password
    fi
    exec $as_owner postgres -D "$dir" -k "$dir" -h "$address" -p "${2-5432}" -c unix_socket_permissions=0700
}

require_password() {
    printf 'local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n' >"$dir/pg_hba.conf"
    [ -f "$dir/password" ] && return
    password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    echo "ALTER ROLE shop PASSWORD '$password'" | $as_owner postgres --single -D "$dir" postgres
    echo "$password" >"$dir/password"
}

case "${1-}:$#" in
install:1) install_if_missing ;;
start:2 | start:3) shift && start "$@" ;;
psql:1) usage ;;
psql:*)
    dir=$(realpath "$2")
    shift 2
    [ -f "$dir/postmaster.pid" ] || fail "no database is running in $dir"
    # The socket is named after the port.
    port=$(sed -n 4p "$dir/postmaster.pid")
    exec psql --no-psqlrc --host="$dir" --port="$port" --username=shop --dbname=postgres --set=ON_ERROR_STOP=1 "$@"
    ;;
*) usage ;;
esac
