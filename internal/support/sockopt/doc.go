// Package sockopt sets the socket options that package net does not offer.
package sockopt
