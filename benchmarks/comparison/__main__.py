from benchmarks.comparison.environment import enter_baseline_environment

if __name__ == "__main__":
    enter_baseline_environment()
    from benchmarks.comparison.cli import main  # imports the baselines' libraries

    main()
