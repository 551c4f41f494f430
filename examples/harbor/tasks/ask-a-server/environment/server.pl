#!/usr/bin/perl
# Answers the line "code" with a number that it chose when it started.
use IO::Socket::INET;

$SIG{PIPE} = "IGNORE";
my $code = 100000 + int rand 900000;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 8, ReuseAddr => 1) or die $!;
while (my $client = $server->accept) {
    print $client (<$client> =~ /^code\s*$/ ? "$code\n" : "unknown\n");
}
