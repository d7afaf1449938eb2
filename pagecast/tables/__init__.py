"""Data frames in and out: conversion, explanations, plots and file writers."""
